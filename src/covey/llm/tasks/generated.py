"""Tasks that generate their problems, a fifth of which are held out for evaluation."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from functools import cached_property, lru_cache
from random import Random
from typing import Any

from covey.errors import UsageError
from covey.llm.tasks.protocol import LanguageTaskSettings, Play, Problem, TaskSource
from covey.llm.tasks.seeding import seeded
from covey.llm.tasks.twins import Twins, Wording, hash_text, possible_keys

_PATIENCE = 1000  # the draws in a row without a new problem after which a search gives up
_SHORT_SURVEY, _LONG_SURVEY = 200, 10_000  # draws
_CHECKED = 7  # the draws that must repeat; few counters cycle through an odd number
_JSON = json.JSONEncoder(sort_keys=True, ensure_ascii=False, allow_nan=False)


def is_held_out(text: str, one_in: int = 5) -> bool:
    """Decide from the content alone, so that no seed or row order moves a problem to the other split."""
    return hash_text(text) % one_in == 0


class Drawn:
    """The `Problems` of a function that draws one problem at random.

    Such problems cannot be listed, so a large sample, the *survey*, stands in for the list. The survey finds
    nearly all the problems if there are at most a few thousand.
    """

    def __init__(self, draw: Callable[[Random], Any], by_text: bool = False) -> None:
        self._draw, self._by_text = draw, by_text

    def training(self, seed: int, step: int, count: int) -> list[Problem]:
        with _stream(f"training {seed} {step}") as random:
            found = self._distinct(random, count, evaluation=False)
        return [found[i % len(found)] for i in range(count)]

    def evaluation(self, seed: int, count: int, without: Set[int] = frozenset()) -> list[Problem]:
        with _stream(f"evaluation {seed}") as random:
            return self._distinct(random, count, evaluation=True, without=without)

    def key(self, problem: Problem) -> int:
        return self._twins.key(_wording(_text(problem.data)))

    def training_keys(self) -> frozenset[int]:
        return frozenset(self._twins.key(x) for text, x in self._survey.items() if not self._holds_out(text))

    def split_by_text(self) -> "Drawn":
        return Drawn(self._draw, by_text=True)

    def listed(self) -> Iterable[Problem]:
        return ()

    def check_repeats(self) -> None:
        def sample() -> list[str]:
            with _stream("check") as random:
                return [_text(self._draw(random)) for _ in range(_CHECKED)]

        if sample() != sample():
            raise UsageError(
                "problem(random) gave other problems when it was called again with the same seed, so no two "
                "scores would be on the same ones. Make every choice with the `random` that it is given, "
                "and not with a counter, the clock or a generator of its own."
            )

    @cached_property
    def _survey(self) -> dict[str, Wording]:
        """Sample the problems. Stop early if no question repeats, as there are then too many to matter."""
        found: dict[str, Wording] = {}
        misses = 0
        with _stream("survey") as random:
            for drawn in range(1, _LONG_SURVEY + 1):
                if (text := _text(self._draw(random))) in found:
                    misses += 1
                else:
                    found[text], misses = _wording(text), 0
                if misses == _PATIENCE or drawn == _SHORT_SURVEY == len({x.question for x in found.values()}):
                    break
        return found

    @cached_property
    def _twins(self) -> Twins:
        return Twins([*self._survey.values()])

    @cached_property
    def _remainder(self) -> int | None:
        """The held-out keys modulo five, or None if a problem's text can decide its split."""
        keys = {*map(self._twins.key, self._survey.values())}
        return None if self._by_text or len(keys) == len(self._survey) else min(key % 5 for key in keys)

    def _holds_out(self, text: str) -> bool:
        if self._remainder is None:
            return is_held_out(text)
        return self._twins.key(_wording(text)) % 5 == self._remainder

    def _distinct(
        self, random: Random, count: int, evaluation: bool, without: Set[int] = frozenset()
    ) -> list[Problem]:
        found: dict[str, Problem] = {}
        misses = 0
        while len(found) < count and misses < _PATIENCE:
            text = _text(data := self._draw(random))
            if (
                text in found
                or self._holds_out(text) != evaluation
                or (without and not without.isdisjoint(possible_keys(_wording(text))))
            ):
                misses += 1
            else:
                found[text], misses = Problem(f"the problem {text[:300]}", data), 0
        if not found and not without:
            raise UsageError(
                "The task has too few different problems to keep some for evaluation and train on the rest. "
                "Give it a wider range."
            )
        return list(found.values())


@contextmanager
def _stream(seed: str) -> Iterator[Random]:
    with seeded(seed):
        yield Random(seed)


@lru_cache(maxsize=2 * _LONG_SURVEY)
def _wording(text: str) -> Wording:
    return Wording.of(json.loads(text))


def _text(data: Any) -> str:
    try:
        return _JSON.encode(data)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"A problem must be plain data (numbers, strings, lists and dicts), but: {error}."
        ) from None


class Generated(LanguageTaskSettings):
    """A task that generates its problems. A subclass defines its settings and the three methods below."""

    @abstractmethod
    def problem(self, random: Random) -> Any:
        """Draw one problem, as plain data."""

    @abstractmethod
    def play(self, problem: Any) -> Play: ...

    @abstractmethod
    def demonstrate(self, problem: Any) -> list[str]:
        """Return the right reply for each turn of `play`."""

    def open(self) -> TaskSource:
        return TaskSource(Drawn(self.problem), self.play, demonstrate=self.demonstrate)

    def _check_order(self, lower: str, upper: str) -> None:
        """In a validator, refuse the setting named `lower` if it is above the one named `upper`."""
        if (low := getattr(self, lower)) > (high := getattr(self, upper)):
            raise ValueError(
                f"task.{lower} = {low} is more than task.{upper} = {high}. "
                "Lower the first or raise the second."
            )
