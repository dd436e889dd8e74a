"""Tasks that make up their problems, and how a fifth of those is kept for evaluation."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from covey.errors import UsageError
from covey.llm.tasks.protocol import LanguageTaskSettings, Play, Problem, Source

_PATIENCE = 1000  # draws in a row that bring nothing new


def is_held_out(text: str, one_in: int = 5) -> bool:
    """Decided by the content alone, so no seed and no order of rows moves a problem across."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8]) % one_in == 0


class Drawn:
    """The `Problems` of a function that draws one."""

    def __init__(self, draw: Callable[[Random], Any]) -> None:
        self._draw = draw

    def training(self, seed: int, step: int, count: int) -> list[Problem]:
        found = self._distinct(Random(f"training {seed} {step}"), count, evaluation=False)
        return [found[i % len(found)] for i in range(count)]

    def evaluation(self, seed: int, count: int) -> list[Problem]:
        return self._distinct(Random(f"evaluation {seed}"), count, evaluation=True)

    def listed(self) -> Iterable[Problem]:
        return ()

    def _distinct(self, random: Random, count: int, evaluation: bool) -> list[Problem]:
        found: dict[str, Problem] = {}
        misses = 0
        while len(found) < count and misses < _PATIENCE:
            data = self._draw(random)
            try:
                text = json.dumps(data, sort_keys=True, ensure_ascii=False, allow_nan=False)
            except (TypeError, ValueError) as error:
                raise UsageError(
                    f"A problem must be plain data (numbers, strings, lists and dicts), but: {error}."
                ) from None
            if text in found or is_held_out(text) != evaluation:
                misses += 1
            else:
                found[text], misses = Problem(f"the problem {text[:300]}", data), 0
        if not found:
            raise UsageError(
                "The task has too few different problems to keep some for evaluation and train on the rest. "
                "Give it a wider range."
            )
        return list(found.values())


class Generated(LanguageTaskSettings):
    @abstractmethod
    def problem(self, random: Random) -> Any:
        """One problem, as plain data."""

    @abstractmethod
    def play(self, problem: Any) -> Play: ...

    def open(self) -> Source:
        return Source(Drawn(self.problem), self.play)

    def _check_order(self, lower: str, upper: str) -> None:
        """For a validator: refuse the setting named `lower` if it is above the one named `upper`."""
        if (low := getattr(self, lower)) > (high := getattr(self, upper)):
            raise ValueError(
                f"task.{lower} = {low} is more than task.{upper} = {high}. "
                "Lower the first or raise the second."
            )
