"""Splits a fixed set of rows into training and evaluation problems, and orders the training ones."""

import logging
import unicodedata
from collections.abc import Callable, Iterable, Sequence, Set
from functools import lru_cache
from itertools import chain, compress
from random import Random
from typing import Any

from covey.errors import UsageError
from covey.llm.graders import exact
from covey.llm.tasks.generated import is_held_out
from covey.llm.tasks.protocol import Problem
from covey.llm.tasks.twins import Twins, Wording, possible_keys

log = logging.getLogger(__name__)


class Rows:
    """The `Problems` of a table. Evaluation uses `test`, or about a tenth of `train` if there is no `test`.

    Twins go to the same split. A row's `text` decides which split, and is equal only for exact copies.
    """

    def __init__(
        self,
        train: list[Problem],
        test: list[Problem] | None,
        text: Callable[[Problem], str] = lambda row: repr(row.data),
        wording: Callable[[Problem], Wording] = lambda row: Wording.of(row.data),
        by_text: bool = False,
    ) -> None:
        self._given, self._text, self._wording = (train, test), text, wording
        rows = [*train, *(test or ())]
        texts, wordings = [*map(text, rows)], [*map(wording, rows)]
        self._twins = Twins(wordings)
        keys = [*map(self._twins.key, wordings)]
        groups: Sequence[object] = texts if by_text else keys
        held = _held_out_tenth(groups, texts) if test is None else set(groups[len(train) :])
        kept = [group not in held for group in groups[: len(train)]]
        self.train, self._keys = [*compress(train, kept)], frozenset(compress(keys, kept))
        self.test = [*compress(train, (not one for one in kept))] if test is None else test
        # The rows that were left out, until a warning reports them.
        self._unreported = 0 if test is None else len(train) - len(self.train)

    def training(self, seed: int, step: int, count: int) -> list[Problem]:
        # Checked only here, because `covey eval` may score the training rows.
        if not (size := len(self.train)):
            raise UsageError(
                "Every prompt of task.train is also in task.test, or has a twin there, which leaves nothing "
                "to train on. Leave task.test unset to hold out a tenth of the rows."
            )
        if self._unreported:
            log.warning(
                f"Leaving out {self._unreported:,} of {size + self._unreported:,} training rows: they are "
                "evaluation rows too, or twins of those."
            )
            self._unreported = 0
        places = (divmod(place, size) for place in range(step * count, (step + 1) * count))
        return [self.train[_order(seed, epoch, size)[index]] for epoch, index in places]

    def evaluation(self, seed: int, count: int, without: Set[int] = frozenset()) -> list[Problem]:
        rows = [x for x in self.test if not without or without.isdisjoint(possible_keys(self._wording(x)))]
        return rows if count >= len(rows) else Random(f"evaluation {seed}").sample(rows, count)

    def key(self, problem: Problem) -> int:
        return self._twins.key(self._wording(problem))

    def training_keys(self) -> frozenset[int]:
        return self._keys

    def split_by_text(self) -> "Rows":
        return Rows(*self._given, self._text, self._wording, by_text=True)

    def listed(self) -> Iterable[Problem]:
        return chain(self.train, self.test)


@lru_cache(maxsize=2)  # a step can straddle two epochs
def _order(seed: int, epoch: int, size: int) -> list[int]:
    return Random(f"training {seed} {epoch}").sample(range(size), size)


def divide(train: list[Problem], test: list[Problem] | None, column: str, answers: str = "answer") -> Rows:
    """Split a table whose prompts are in `column`."""

    def wording(row: Problem) -> Wording:
        return Wording.of_prompt(row.data[column], exact.answer_text(row.data.get(answers)))

    return Rows(train, test, lambda row: _content(row, column), wording)


def _held_out_tenth(groups: Sequence[object], texts: Sequence[str]) -> set[object]:
    """Choose about a tenth of the groups, but never none or all. A group's smallest text decides."""
    least: dict[object, str] = {}
    for group, text in zip(groups, texts, strict=True):
        least[group] = min(text, least.get(group, text))
    if len(least) < 2:
        raise UsageError(
            "task.train has only one distinct prompt, apart from letter case, punctuation and the like, so "
            "none can be kept for evaluation. Add rows, or set task.test."
        )
    held = {group for group, text in least.items() if is_held_out(text, one_in=10)}
    return held if 0 < len(held) < len(least) else {min(least, key=least.__getitem__)}


def _content(row: Problem, column: str) -> str:
    """Validate a prompt, and return text that ignores spacing, Unicode form, and string or message form."""
    prompt = row.data.get(column)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if fault := _fault(messages):
        raise UsageError(f'In {row.label}, "{column}" {fault}')
    text = "\n".join(f"{message['role']}: {' '.join(message['content'].split())}" for message in messages)
    return unicodedata.normalize("NFC", text)


def _fault(messages: Any) -> str | None:
    if messages is not None and not (isinstance(messages, list) and all(map(is_message, messages))):
        return 'is neither text nor a list of messages such as [{"role": "user", "content": "Hello"}].'
    if not messages or not any(message["content"].strip() for message in messages):
        return "is empty. Fill it in, or delete the row."
    if messages[-1]["role"] == "assistant":
        return "ends with the assistant's message, and the answer is another. Join the two."
    try:
        for message in messages:
            message["content"].encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, and no tokenizer takes one
        return r"holds half of a character (an escape from \ud800 to \udfff). Delete it."
    return None


def is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
