"""The `math` reward: finding the answer that a reply marks, and comparing it with the gold one."""

import re
from collections.abc import Iterable

from covey.errors import UsageError, printable
from covey.llm.graders import dates, golds, numerals, symbolic
from covey.llm.graders.answer_column import AnswerColumn
from covey.llm.graders.spelling import without_markup

PACKAGES = ("math-verify", "sympy")
_CHECKED = 20  # symbolic gold answers parsed at the start, at 10 ms or more each
_MAX_WORDS = 30  # in a gold answer; more is a worked solution with no answer marked
_MAX_SPELLINGS = 3  # of one answer, offered side by side
_PLAIN = re.compile(rf"-?(?:{numerals.DIGITS})")
_PAIR = re.compile(r"-?\d+,\d\d?")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+(\S.*)")
# Markdown headings start the same way: "#### Step 2" and "#### 2. Add them" mark nothing.
_HEADING = re.compile(r"\**+(?:\d+\. +\**)?[A-Za-z]{2}")
_MAYBE = r"(?:or|maybe|perhaps|possibly|alternatively)\b"
_PUNCTUATION = r"(?:[\s$,;.?*/#]|\\[()\[\],; ]|\\q?quad|\\text\{|[}(])*+"
_BESIDE = re.compile(rf"{_PUNCTUATION}(?:and\b{_PUNCTUATION})?|[^\d]*\b{_MAYBE}[^\d]*", re.IGNORECASE)
_LONGEST_GAP = 30  # characters between two marks that are offered together
_AFTERTHOUGHT = re.compile(
    rf"(?:{_PUNCTUATION}{_MAYBE})+(?: it is| it's)?{_PUNCTUATION}(-?(?:{numerals.DIGITS}))"
    r"[$)]*(?:[.?,]?(?:\n|$)|[.?,] )",
    re.IGNORECASE,
)


def marked(text: str) -> str | None:
    r"""Return the content of the last \boxed{}, or else what follows the last ####.

    Answers that are offered side by side, as in "\boxed{17} or \boxed{18}", are returned as one list.
    """
    marks = _boxes(text) or _hashes(text)
    if not marks:
        return None
    start, end, answer = marks.pop()
    offered = [answer]
    if afterthought := _AFTERTHOUGHT.match(text[end : end + 2 * _LONGEST_GAP]):
        offered.append(afterthought[1])
    while marks and start - marks[-1][1] <= _LONGEST_GAP and _BESIDE.fullmatch(text, marks[-1][1], start):
        start, _, answer = marks.pop()
        offered.append(answer)
    return " or ".join(filter(None, dict.fromkeys(reversed(offered)))) or None


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """Return the start, the end and the content of each box that is not inside another."""
    opened: list[re.Match[str]] = []
    boxes: list[tuple[re.Match[str], int]] = []
    for token in re.finditer(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]", text):
        if token[1] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (opening := opened.pop())[1]:
            while boxes and boxes[-1][1] > opening.start():
                boxes.pop()
            boxes.append((opening, token.end()))
    return [(opening.start(), end, text[opening.end() : end - 1].strip()) for opening, end in boxes]


def _hashes(text: str) -> list[tuple[int, int, str]]:
    lines = [(*line.span(), line[1].strip()) for line in _HASHES.finditer(text)]
    marks = [line for line in lines if not _HEADING.match(line[2])]
    if lines and not marks and not text[lines[-1][1] :].strip():
        # A heading has text under it, so words on the very last line are an answer.
        last = lines[-1][2]
        if len(last) <= golds.LONGEST and (not re.search(r"\d|:$", last) or dates.read(last)):
            return lines
    return marks


def gold(solution: str) -> str:
    """Return the marked answer of a worked solution, or the whole text of a bare answer."""
    return marked(solution) or solution.rpartition("####")[2].strip()


def boxed(answer: str) -> str:
    return rf"\boxed{{{answer}}}"


def equal(expected: str, answer: str | None) -> bool:
    if answer is None or len(answer) > golds.LONGEST:
        return False
    spellings = re.split(r" or |\\text\{ ?or ?\}", answer)
    if 1 < len(spellings) <= _MAX_SPELLINGS and all(_equal(expected, one) for one in spellings):
        return True
    return _equal(expected, answer)


def matches(cell: str, answer: str | None, column: AnswerColumn) -> bool:
    """Whether the answer equals a table's cell, which is read as the rest of its column shows."""
    if cell in column.versions:
        return answer is not None and golds.same_words(cell, without_markup(answer))
    if cell not in column.numbers:
        return equal(gold(cell), answer)
    # Even so, 2,3 may be a list of two roots.
    as_written = answer == cell or (bool(_PAIR.fullmatch(cell)) and equal(cell, answer))
    return as_written or equal(column.numbers[cell], answer)


def _equal(expected: str, answer: str) -> bool:
    return golds.equal(expected, answer, mathematics=True)


def check(answers: Iterable[tuple[str, str]]) -> None:
    """Refuse any gold answer that cannot be graded. `answers` holds (label, answer) pairs."""
    parsed: set[str] = set()
    for label, answer in answers:
        readable = 0 < len(answer) <= golds.LONGEST
        if readable and not _PLAIN.fullmatch(answer):
            kind = golds.read(answer, True)
            if isinstance(kind, golds.Words):
                readable = 0 < len(kind.text.split()) <= _MAX_WORDS
            elif isinstance(kind, golds.Amount) and kind.value is None and len(parsed) < _CHECKED:
                parsed.add(answer)
                readable = symbolic.equal(kind.magnitude, kind.magnitude)
        if not readable:
            raise UsageError(
                f'In {label}, the answer "{printable(answer[:80])}" cannot be read as mathematics. '
                r"Write a number, LaTeX, a date or a few words, alone, inside \boxed{} or after ####."
            )
