"""All that the loop knows of a method, a model and a task."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

Row = dict[str, Any]  # one line of metrics.jsonl
Arrays = dict[str, "NDArray[Any]"]
Blocks = Mapping[str, Callable[[], Arrays]]
Check = Callable[[Sequence[Row]], str | None]  # what the latest rows show to be wrong with a run, if anything
Checks = dict[str, Check]  # by the fault's name
Play = Callable[[range, Any], list[Any]]  # the scores of some members in a trial, in parts


class Model(Protocol):
    """What a run trains. It stands without its trainer; `catalog.MODEL_KINDS` finds its `load(folder)`."""

    kind: ClassVar[str]

    def save(self, folder: Path) -> None: ...

    def export(self, out: Path, merge: bool) -> str | None:
        """Write it for use without Covey. If that fails, whatever was at `out` is still there.

        It returns how to call the export, if loading it is not enough to make it act as it did in the run.
        """


class Trainer(Protocol):
    """A method at work on a task. Its constructor takes the recipe, the task and the model to go on from."""

    checks: Checks

    def step(self) -> Row:
        """One update, returning its metrics and its own `samples`. If it raises, it has changed nothing."""

    def model(self) -> Model: ...

    def state(self) -> Arrays:
        """Everything besides the model that later steps depend on."""

    def blocks(self) -> Blocks:
        """Large parts of that state. In a run, a name always holds the same, so it is written only once."""

    def restore(self, state: Arrays) -> None:
        """`state` holds the blocks' arrays too."""


class Distributable(Trainer, Protocol):
    """An ES trainer. Copies of it can share a step, and stay equal by following the one that applies it."""

    last_update: Any  # all that a copy needs to repeat the last update; it holds neither weights nor noise

    def partition(self, workers: int) -> list[range]:
        """The population, in order, cut into what a worker should take at once."""

    def score(self, members: range, trial: Any = None) -> Any:
        """The episodes of some of this step's members, or of a probe's. It changes nothing."""

    def probe(self, play: Play | None = None) -> Row:
        """Choose sigma, before the first step. That is news too. `play` stands in for `score`."""

    def apply(self, *scores: Any) -> Row:
        """Update from the whole population's, in order."""

    def replay_update(self, news: Any) -> object: ...

    def load_model(self, model: Any) -> None:
        """Take on another copy's model. `restore` must follow."""

    def checksum(self) -> int: ...


@dataclass(frozen=True)
class Evaluation:
    reward: float | None  # None when every episode failed
    stderr: float | None
    episodes: int
    metrics: Mapping[str, float | None]
    transcripts: Sequence[Row] = ()

    @classmethod
    def of(
        cls, rewards: Sequence[float], summary: Mapping[str, float | None], transcripts: Sequence[Row] = ()
    ) -> Evaluation:
        """From each episode's reward, NaN where it failed, and their summary."""
        whole, metrics = [reward for reward in rewards if math.isfinite(reward)], dict(summary)
        stderr = statistics.stdev(whole) / math.sqrt(len(whole)) if len(whole) > 1 else 0.0
        return cls(metrics.pop("reward"), stderr if whole else None, len(rewards), metrics, transcripts)

    def row(self) -> Row:
        figures = {"reward": self.reward, "stderr": self.stderr, "episodes": self.episodes, **self.metrics}
        return {f"eval/{key}": value for key, value in figures.items()}

    @classmethod
    def from_row(cls, row: Row) -> Evaluation:
        figures = {key.removeprefix("eval/"): value for key, value in row.items() if key.startswith("eval/")}
        return cls(figures.pop("reward"), figures.pop("stderr"), figures.pop("episodes"), figures)


class Task(Protocol):
    """A task, open for work. Its constructor takes the recipe and the directory to work in."""

    packages: Sequence[str]  # whose versions can change a result
    files: Sequence[Path]  # the user's own, likewise
    versions: Mapping[str, str]  # of anything else, such as a model's revision

    def first_model(self, start: Any | None) -> Model:
        """A new model for the recipe, or `start` once it is known to fit."""

    def evaluate(self, model: Any) -> Evaluation: ...

    def close(self) -> None: ...


class DistributableTask(Task, Protocol):
    """A task whose copies can share an evaluation."""

    def partition(self, workers: int) -> list[range]: ...

    def evaluate_shard(self, model: Any, episodes: range) -> Any: ...

    def merge_evaluations(self, *examined: Any) -> Evaluation: ...


def divided(count: int, parts: int) -> list[range]:
    """Up to `parts` ranges that are as equal as can be."""
    parts = min(parts, count)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
