"""The interfaces through which the training loop and the cluster use a method, a model and a task."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Protocol,
    Self,
    TypeVar,
    runtime_checkable,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

Row = dict[str, Any]  # one line of metrics.jsonl
Arrays = dict[str, "NDArray[Any]"]
Blocks = Mapping[str, Callable[[], Arrays]]
Check = Callable[[Sequence[Row]], str | None]  # describes a fault that the latest rows show, or returns None
Checks = dict[str, Check]  # by the fault's name

# Keys of a step's metrics. The first holds sentences for the user, which are shown and not logged. The second
# counts the samples, among all of the step's, that only scored the model on the true task.
NEWS, CHECK_SAMPLES = "news", "train/check_samples"
# A key that is added to a trainer's state when the run goes on with other task.args. The trainer must then
# forget its scores, and drop its episodes in progress.
TASK_CHANGED = "task_changed"

ModelT = TypeVar("ModelT", bound="Model", contravariant=True)
ResultT = TypeVar("ResultT", bound="PartialResult")
UpdateT = TypeVar("UpdateT")
TrialT = TypeVar("TrialT")  # the settings that the sigma search tries on some members
GroupT = TypeVar("GroupT")  # every member's episode of one problem
ShardT = TypeVar("ShardT")  # the result of some of an evaluation's episodes


class Model(Protocol):
    """What a run trains. A model works without its trainer; `catalog.MODEL_KINDS` finds its loader."""

    kind: ClassVar[str]

    def save(self, folder: Path) -> None: ...

    def export(self, out: Path, merge: bool) -> str | None:
        """Write the model for use without Covey. If that fails, whatever was at `out` is still there.

        Returns instructions for calling the export, if loading it is not enough to act as in the run.
        """


class Trainer(Protocol):
    """Runs a method on a task. The constructor takes the recipe, the task and the initial model."""

    checks: Checks

    def step(self) -> Row:
        """Make one update, and return its metrics and its `samples`. A step that raises changes nothing."""

    def model(self) -> Model: ...

    def learnt(self) -> Model:
        """Return what training has now reached. That is the model, unless the method keeps an earlier one."""
        return self.model()

    def state(self) -> Arrays:
        """Return everything besides the model that later steps depend on."""

    def blocks(self) -> Blocks:
        """Return the large parts of the state. A name's contents never change, so each is written once."""
        return {}

    def restore(self, state: Arrays) -> None:
        """Continue from `state`, which includes the arrays of the blocks."""


class PartialResult(Protocol):
    """The result of scoring consecutive members of a population."""

    @property
    def members(self) -> range: ...

    def merge(self, following: Self) -> Self:
        """Return the result of these members and of those that directly follow them.

        The bits must depend only on which members are covered: not on the cuts, nor on the order of merging.
        """


@dataclass(frozen=True)
class Reduction(Generic[UpdateT]):
    """What a whole population's result amounts to."""

    update: UpdateT  # the fitness and any statistics; it holds neither weights nor noise
    metrics: Row  # including `samples`


class SigmaChoice(NamedTuple):
    """The update that the sigma search makes before the first step."""

    sigma: float


class Distributable(Trainer, Protocol[ModelT, ResultT, UpdateT, TrialT]):
    """An ES trainer whose replicas can share a step.

    A step is `score` for each part of the population, `merge_results`, `reduce` and `update`. Only `update`
    changes the trainer, so replicas stay equal by calling it with the driver's `last_update`.
    """

    last_update: UpdateT | SigmaChoice | None

    def partition(self, workers: int) -> list[range]:
        """Cut the population, in order, into the parts that a worker should score at once."""

    def score(self, members: range, trial: TrialT | None = None) -> ResultT:
        """Run the episodes of some members of this step, or of a trial of the sigma search."""

    def reduce(self, result: ResultT) -> Reduction[UpdateT]:
        """Compute the update and the metrics from the whole population's result."""

    def update(self, update: UpdateT | SigmaChoice) -> Row:
        """Apply an update, keep it as `last_update`, and return metrics of the change to the model."""

    def probe(self, score: Callable[[range, TrialT], ResultT] | None = None) -> Row:
        """Choose sigma before the first step, and apply it as an update. `score` replaces `self.score`."""

    def load_model(self, model: ModelT) -> None:
        """Take another replica's model. A call to `restore` must follow."""

    def checksum(self) -> int: ...


@runtime_checkable
class GradesGroups(Protocol[ResultT, GroupT]):
    """A distributable trainer whose rewards may compare the episodes of different members."""

    def graded(self, result: ResultT, grade: Callable[[list[GroupT]], list[GroupT]]) -> ResultT:
        """Complete the rewards of a whole population. `grade` may spread the groups over workers."""

    def grade(self, groups: list[GroupT]) -> list[GroupT]: ...


@dataclass(frozen=True)
class Evaluation:
    """A model's score: the mean reward of some episodes, with its standard error."""

    reward: float | None  # None when every episode failed
    stderr: float | None
    episodes: int
    metrics: Mapping[str, float | None]
    transcripts: Sequence[Row] = field(default=(), repr=False)
    rewards: Sequence[float] = field(default=(), repr=False)  # of each episode; NaN for one that failed

    @classmethod
    def of(
        cls, rewards: Sequence[float], summary: Mapping[str, float | None], transcripts: Sequence[Row] = ()
    ) -> Evaluation:
        """Build an evaluation from the episodes' summary and their rewards, which are NaN for failures."""
        finite, metrics = [reward for reward in rewards if math.isfinite(reward)], dict(summary)
        stderr = statistics.stdev(finite) / math.sqrt(len(finite)) if len(finite) > 1 else 0.0
        mean, each = metrics.pop("reward"), [*map(float, rewards)]
        return cls(mean, stderr if finite else None, len(rewards), metrics, transcripts, each)

    def row(self) -> Row:
        figures = {"reward": self.reward, "stderr": self.stderr, "episodes": self.episodes, **self.metrics}
        return {f"eval/{key}": value for key, value in figures.items()}


class Task(Protocol):
    """A task that is ready to run episodes. The constructor takes the recipe and the working directory."""

    # A run records these three, because each can change a result.
    packages: Sequence[str]
    files: Sequence[Path]  # the user's own
    versions: Mapping[str, str]  # of anything else, such as a model's revision
    # The import paths of the classes that must wrap the trainer, from the inside out
    supervisors: Sequence[str]

    def first_model(self, start: Any | None) -> Model:
        """Return a new model for the recipe, or check that `start` fits the task and return that."""

    def evaluate(self, model: Any) -> Evaluation: ...

    def close(self) -> None: ...


class DistributableTask(Task, Protocol[ShardT]):
    """A task whose replicas can share an evaluation."""

    def partition(self, workers: int) -> list[range]: ...

    def evaluate_shard(self, model: Model, episodes: range) -> ShardT: ...

    def merge_evaluations(self, *shards: ShardT) -> Evaluation: ...


def merge_results(parts: Iterable[ResultT]) -> ResultT:
    """Merge parts that together cover consecutive members, in any order and each as soon as it arrives."""
    by_start: dict[int, ResultT] = {}
    by_stop: dict[int, ResultT] = {}
    for part in parts:
        if (before := by_stop.pop(part.members.start, None)) is not None:
            part = before.merge(part)
        if (after := by_start.pop(part.members.stop, None)) is not None:
            part = part.merge(after)
        by_start[part.members.start] = by_stop[part.members.stop] = part
    (result,) = by_start.values()
    return result


def divided(count: int, parts: int) -> list[range]:
    """Cut `range(count)` into at most `parts` ranges of nearly equal length."""
    parts = min(parts, count)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def means_stop(answer: object) -> bool:
    """Return whether a user's callback answered True, as Python's boolean or NumPy's.

    A number does not count, because a callback that ends in file.write(...) returns one.
    """
    return (answer is True or getattr(answer, "dtype", None) == "bool") and bool(answer)
