"""Detects *twins*: near-duplicate problems that ask the same question in a different wording or frame."""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple, Self

_SYSTEM_ROLES = ("system", "developer")
_PROMPT_FIELDS, _SYSTEM_FIELDS = ("prompt", "question", "messages"), ("system", "system_prompt")
_MAX_SYSTEMS = 10  # the most system messages with which one question is plausibly repeated

_RAISED = re.compile("[\u00b2\u00b3\u00b9\u2070-\u207f]+")  # normalising would turn 2³ into 23
_MARKS = re.compile("[\u0300-\u0337\u0339-\u036f\ufe00-\ufe0f]")  # accents, but not the stroke of ≠
_ALIKE = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4\u2032`", "'") | dict.fromkeys("\u2010\u2011\u2013\u2212", "-")
)
_JOINING = re.compile(r"(?<=\w)'(?=\w)")
_HYPHEN = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})")
_TOKEN = re.compile(
    r"""
    \w+ (?: (?<=\d) [.,:] \d+ )*        # a word or a number
    | (?<![\w.]) \. \d+                 # .5
    | != | (?<=[\d)]) ! (?![!\s]*$)     # a factorial, unless it could be the sentence's own mark
    | ' (?='*\()                        # a derivative
    | [^\s.,;:?!'"¿¡«»“”„—。、「」؟،।]  # any sign but a sentence's punctuation
    """,
    re.VERBOSE,
)


def plain(text: str) -> str:
    """Return a text's words, numbers and signs, without letter case, accents, spacing or punctuation."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", _RAISED.sub(r"^\g<0>", text).translate(_ALIKE))
        text = _MARKS.sub("", text.casefold())
        text = text.translate({ord(x): None for x in set(text) if unicodedata.category(x) == "Cf"})
    text = text.lower().translate(_ALIKE)
    return " ".join(_TOKEN.findall(_HYPHEN.sub(" ", _JOINING.sub("", text))) or text.split())


class Wording(NamedTuple):
    """The digest of each part of a problem, or 0 for a part that it lacks."""

    question: int
    system: int
    answer: int
    rest: int  # whatever else may make it another problem, such as a game's secret

    @classmethod
    def of(cls, data: Any) -> Self:
        """Digest a prompt, a dict that may have a prompt among its fields, or any other plain data."""
        if not isinstance(data, Mapping):
            return cls.of_prompt(data)
        system = [data[name] for name in _SYSTEM_FIELDS if data.get(name)]
        rest = {name: x for name, x in data.items() if name not in _SYSTEM_FIELDS}
        if field := next((name for name in _PROMPT_FIELDS if data.get(name)), None):
            prompt = rest.pop(field)
            return cls.of_prompt(prompt, rest.get("answer"), system)._replace(rest=_digest(rest))
        return cls.of_prompt(rest, None, system)

    @classmethod
    def of_prompt(cls, prompt: Any, answer: Any = None, system: Sequence[Any] = ()) -> Self:
        system = [*system]
        if isinstance(prompt, list) and all(isinstance(x, Mapping) and "content" in x for x in prompt):
            system += [x["content"] for x in prompt if x.get("role") in _SYSTEM_ROLES]
            contents = [x["content"] for x in prompt if x.get("role") not in _SYSTEM_ROLES]
            prompt = contents[0] if len(contents) == 1 else contents
        return cls(_digest(prompt), _digest(system), _digest(answer), 0)


class Twins:
    """Gives twins the same key, which is a digest of their question.

    A task may ask one generic question about many things, such as "Summarise this" about each system message.
    The key of such a problem is a digest of its question, system message and other fields.
    """

    def __init__(self, wordings: Sequence[Wording]) -> None:
        counts, variants = Counter(one.question for one in wordings), defaultdict(set)
        for one in wordings:
            if counts[one.question] > 1:
                variants[one.question].add(one)
        spread = Counter(system for system, _ in {(x.system, x.question) for x in wordings if x.system})
        usual = median(counts.values() or [1])
        answers_vary = any(one.answer != wordings[0].answer for one in wordings)

        def is_generic(asked: set[Wording]) -> bool:
            answers, systems = {one.answer for one in asked}, {one.system for one in asked if one.system}
            if answers_vary and len(answers) == 1 and 0 not in answers:
                return False
            # Unless its answers show different problems, a question must stand out among the rest.
            limit = _MAX_SYSTEMS * (1 if len(answers) > 1 else usual)
            if len(systems) > min(len(counts), limit):
                return len(systems) > median(spread[system] for system in systems)
            return len({one.rest for one in asked}) > 1

        self._generic = {0, *(question for question, asked in variants.items() if is_generic(asked))}

    def key(self, wording: Wording) -> int:
        return _full_key(wording) if wording.question in self._generic else wording.question


def possible_keys(wording: Wording) -> tuple[int, int]:
    """Return both keys that a problem can have, since its key depends on the other problems."""
    return wording.question, _full_key(wording)


def _full_key(wording: Wording) -> int:
    return hash_text(f"\n{wording.question} {wording.system} {wording.rest}")


def _digest(value: Any) -> int:
    if value is None or value in ("", [], {}):
        return 0
    return hash_text(plain(value) if isinstance(value, str) else json.dumps(_plain_data(value)))


def _plain_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain_data(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [*map(_plain_data, value)]
    return plain(value) if isinstance(value, str) else value


def hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])
