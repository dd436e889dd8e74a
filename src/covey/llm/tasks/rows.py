"""The problems of a fixed set of rows: which are evaluated on, and the order of the rest."""

import logging
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from random import Random
from typing import Any

from covey.errors import UsageError
from covey.llm.tasks.generated import is_held_out
from covey.llm.tasks.protocol import Problem


class Rows:
    def __init__(self, train: list[Problem], test: list[Problem]) -> None:
        self._train, self._test = train, test

    def training(self, seed: int, step: int, count: int) -> list[Problem]:
        if not (size := len(self._train)):  # only now, since `covey eval` may well score the training rows
            raise UsageError(
                "Every prompt of task.train is also in task.test, which leaves nothing to train on. "
                "Leave task.test unset to hold out a tenth of the rows."
            )
        places = (divmod(place, size) for place in range(step * count, (step + 1) * count))
        return [self._train[_order(seed, epoch, size)[index]] for epoch, index in places]

    def evaluation(self, seed: int, count: int) -> list[Problem]:
        if count >= len(self._test):
            return list(self._test)
        return Random(f"evaluation {seed}").sample(self._test, count)

    def listed(self) -> Iterable[Problem]:
        return chain(self._train, self._test)


@lru_cache(maxsize=2)  # a step can straddle two epochs
def _order(seed: int, epoch: int, size: int) -> list[int]:
    return Random(f"training {seed} {epoch}").sample(range(size), size)


def divide(train: list[Problem], test: list[Problem] | None, column: str) -> Rows:
    """Keep each prompt in `column` on one side. With no `test`, about a tenth of them are held out."""
    prompts = [_content(row, column) for row in train]
    if test is None:
        distinct = set(prompts)
        if len(distinct) < 2:
            raise UsageError(
                "task.train has only one distinct prompt, so none can be kept for evaluation. "
                "Add rows, or set task.test."
            )
        held = held_out_tenth(distinct)
        test = [row for row, prompt in zip(train, prompts, strict=True) if prompt in held]
    else:
        held = {_content(row, column) for row in test}
        shared = sum(prompt in held for prompt in prompts)
        if 0 < shared < len(train):
            logging.getLogger(__name__).warning(
                f"Leaving out {shared:,} of {len(train):,} training rows: their prompts are in task.test."
            )
    return Rows([row for row, prompt in zip(train, prompts, strict=True) if prompt not in held], test)


def held_out_tenth(distinct: set[str]) -> set[str]:
    """About a tenth of two or more texts, and never none or all."""
    held = {text for text in distinct if is_held_out(text, one_in=10)}
    return held if held and held != distinct else {min(distinct)}


def _content(row: Problem, column: str) -> str:
    """A valid prompt as text, the same for any spacing or composition, and as a string or one message."""
    prompt = row.data.get(column)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if fault := _fault(messages):
        raise UsageError(f'In {row.label}, "{column}" {fault}')
    text = "\n".join(f"{message['role']}: {' '.join(message['content'].split())}" for message in messages)
    return unicodedata.normalize("NFC", text)


def _fault(messages: Any) -> str | None:
    if messages is not None and not (isinstance(messages, list) and all(map(_is_message, messages))):
        return 'is neither text nor a list of messages such as [{"role": "user", "content": "Hello"}].'
    if not messages or not any(message["content"].strip() for message in messages):
        return "is empty. Fill it in, or delete the row."
    if messages[-1]["role"] == "assistant":
        return "ends with the assistant's message. Remove that one: the model writes it."
    try:
        for message in messages:
            message["content"].encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, and no tokenizer takes one
        return r"holds half of a character (an escape from \ud800 to \udfff). Delete it."
    return None


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
