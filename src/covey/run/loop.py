"""The loop that every method runs in: step, evaluate, log, save."""

import copy
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import cast

from covey.recipe.settings import SPACINGS, BudgetSettings, Recipe
from covey.run import checkpoint
from covey.run.diagnostics.monitor import Diagnostics
from covey.run.folder import Best, EvalConditions
from covey.run.loggers import Output
from covey.run.progress import Progress
from covey.run.protocols import (
    NEWS,
    Distributable,
    Evaluation,
    Model,
    PartialResult,
    Row,
    Task,
    Trainer,
    means_stop,
)
from covey.run.writer import RunWriter
from covey.system import signals
from covey.system.timing import Stopwatch

Callback = Callable[[Row], object]

_RELATIVE_TOLERANCE = 1e-4
_NOISE_MARGIN = 4 * math.sqrt(2)  # four standard errors of a difference, in standard errors of one score

log = logging.getLogger(__name__)


def spent(budget: BudgetSettings, row: Row) -> float:
    """Return the fraction of the budget that is used up, which is 1 or more when the run is over."""
    scored = row.get("eval/reward") is not None and not row.get("eval/failed")
    if scored and budget.reward is not None and row["eval/reward"] >= budget.reward:
        return 1.0
    uses = [
        (row["step"], budget.steps),
        (row["samples"], budget.samples),
        (row["seconds"] / 60, budget.minutes),
    ]
    return max((used / limit if limit else 1.0 for used, limit in uses if limit is not None), default=0.0)


def finished(budget: BudgetSettings, row: Row) -> bool:
    return (spent(budget, row) >= 1 or "stopped" in row) and "eval/reward" in row


class Loop:
    def __init__(
        self, recipe: Recipe, task: Task, trainer: Trainer, writer: RunWriter, start_up: float = 0.0
    ) -> None:
        self.recipe, self.task, self.trainer, self.writer = recipe, task, trainer, writer
        index = writer.index
        # Wherever an exception can occur, `row` describes the trainer's current state.
        self.row: Row = index.row if index else {"step": 0, "seconds": 0.0, "samples": 0}
        self.best = index.best if index else None
        self._baseline = index.baseline if index else None
        self._former_bests = {*(index.former_bests if index else ())}
        self._outdated_step: int | None = None  # a step whose logged evaluation is out of date
        self._saved_at = time.monotonic()
        evaluated = deque((row for row in writer.run.rows() if "eval/reward" in row), maxlen=1)
        self._evaluated = evaluated.pop() if evaluated else self.row  # the latest row with an evaluation
        self.evaluation: Evaluation | None = None  # the latest, if this process has made one
        self.failure: Exception | None = None  # what the user's callback raised
        changed = writer.run.provenance().last_step_of_other_args if index else -1
        earlier = (x | {"eval/reward": None} if x["step"] <= changed else x for x in writer.run.rows())
        self._diagnostics = Diagnostics(trainer.checks, index.findings if index else (), earlier)
        self._stopwatch = Stopwatch(index.seconds if index else {})
        self._stopwatch.seconds["start-up"] += start_up

    def run(
        self, progress: Progress, output: Output = lambda _: None, callback: Callback | None = None
    ) -> None:
        """Train until the budget is spent or `callback` stops the run. `failure` holds what it raised."""
        resumed = self.row if self.writer.index else None
        is_stopped = False
        try:
            self._rescore()
            while True:
                self._record()
                if self.row is not resumed:
                    is_stopped = self._ask(callback)
                    output(self.row)
                progress.show(self.row, self._spent())
                if is_stopped or self._budget_is_spent():
                    return
                signals.check()
                self._step(progress)
        except OSError:
            raise  # the disk failed, so the last commit stands
        except BaseException:
            self._save()
            raise

    def _ask(self, callback: Callback | None) -> bool:
        """Show the row to the user's callback. If that ends the run, save it and return True."""
        try:
            with signals.immediate():
                answer = callback(copy.deepcopy(self.row)) if callback else None
            is_stopped = means_stop(answer)
        except Exception as error:
            self.failure = error
            self._save()
            return True
        if is_stopped:
            self.row = self.row | {"stopped": 1}
            self._record(is_stopped=True)
        return is_stopped

    def _step(self, progress: Progress) -> None:
        started, probe = time.perf_counter(), {}
        if self.recipe.method.probed and not self.row["step"]:
            with self._stopwatch.timing("probe"):
                probe = cast("Distributable[Model, PartialResult, object, object]", self.trainer).probe()
            progress.show_probe(probe)
        with self._stopwatch.timing("training"):
            metrics = self.trainer.step()
        news = metrics.pop(NEWS, ())
        self.row = {
            "step": self.row["step"] + 1,
            "seconds": self.row["seconds"] + time.perf_counter() - started,
            "samples": self.row["samples"] + metrics.pop("samples") + probe.get("probe/samples", 0),
            **metrics,
            **probe,
        }
        for sentence in news:
            progress.say(sentence)

    def _record(self, is_stopped: bool = False) -> None:
        """With `is_stopped`, the row has been recorded once already, and now turns out to be the last."""
        step, is_last, improved = self.row["step"], is_stopped or self._budget_is_spent(), False
        if (is_last or self._is_due()) and "eval/reward" not in self.row:
            with self._stopwatch.timing("evaluation"):
                evaluation = self.evaluation = self.task.evaluate(self.trainer.model())
            self.writer.write_transcripts(step, evaluation.transcripts)
            self.row = self._evaluated = self.row | evaluation.row()
            score = self._score(step, self.row)
            if improved := self.best is None or _ranking_key(score) > _ranking_key(self.best):
                self.best = score
        # A finding is saved at once, so that a report made during the run shows it.
        found = not is_stopped and self.recipe.budget.steps != 0 and self._diagnostics.check_row(self.row)
        overdue = time.monotonic() - self._saved_at >= 60 * self.recipe.checkpoint.minutes
        if improved or found or overdue or self._is_kept_step() or is_last:
            self._save()
        else:
            self.writer.write_row(self.row)

    def _is_due(self) -> bool:
        """Return whether a step has reached a multiple of any spacing since the last evaluation."""
        settings = self.recipe.eval
        spacings = {"samples": settings.samples, "seconds": 60 * (settings.minutes or 0)}
        return _is_multiple(self.row["step"], settings.every) or any(
            self.row[key] // size > self._evaluated[key] // size for key, size in spacings.items() if size
        )

    def _save(self) -> None:
        if self.best:  # before the first evaluation there is nothing to lose
            details = {
                "findings": self._diagnostics.findings,
                "seconds": self._stopwatch.seconds,
                "baseline": self._baseline,
                "former_bests": sorted(self._former_bests),
            }
            with self._stopwatch.timing("saving"):
                self.writer.commit(self.trainer, self.row, self.best, self._is_kept_step(), **details)
            self._saved_at = time.monotonic()

    def _rescore(self) -> None:
        """On resuming, check that the best score still holds, and otherwise choose the best model again.

        Hashing the user's files is not enough: a reward may also depend on a service, a package or an
        environment variable.
        """
        if not (old := self.best):
            return
        rows = {old.step: self._evaluate_step(old.step)}
        now = self._score(old.step, rows[old.step])
        new_task = self.writer.has_new_args
        if _agree(old, now) and not (self.writer.found_changes or new_task):
            return
        rows |= {step: self._evaluate_step(step) for step in {0, self.row["step"]} - rows.keys()}
        logged = {0: self._baseline or next(self.writer.run.rows()), self.row["step"]: self.row}
        earlier = [old, *(self._score(step, row) for step, row in logged.items() if "eval/reward" in row)]
        self._baseline = rows[0]
        if not new_task and all(
            _agree(score, self._score(score.step, rows[score.step])) for score in earlier
        ):
            return
        cause = "The evaluation episodes have" if old.eval != now.eval else "The task's scoring has"
        if new_task:
            cause = "task.args has"
        elif old.eval == now.eval and any(_beyond_chance(score, rows[score.step]) for score in earlier):
            self.writer.record_other_reward(self.row)
        # The change may be a mistake or an outage, so the old best model is kept and can win again.
        self._former_bests.add(old.step)
        rows |= {step: self._evaluate_step(step) for step in self._former_bests - rows.keys()}
        self.best = max((self._score(step, rows[step]) for step in sorted(rows)), key=_ranking_key)
        self._outdated_step = self.row["step"]
        self._diagnostics.rescored(self.row["step"])
        log.warning(
            f"{cause} changed, so later scores do not pair with earlier ones. The first, the best and the "
            f"latest model were scored again, and the best is that of step {self.best.step}."
        )

    def _evaluate_step(self, step: int) -> Row:
        latest = step == self.row["step"]
        model = self.trainer.model() if latest else checkpoint.load_model(self.writer.run.checkpoint(step))
        with self._stopwatch.timing("evaluation"):
            return self.task.evaluate(model).row()

    def _score(self, step: int, row: Row) -> Best:
        return Best(
            step=step,
            reward=row["eval/reward"],
            failed=row.get("eval/failed", 0),
            eval=self._eval_conditions(),
        )

    def _eval_conditions(self) -> EvalConditions:
        return EvalConditions(**self.recipe.eval.model_dump(exclude={*SPACINGS, "replies"}))

    def _is_kept_step(self) -> bool:
        return _is_multiple(self.row["step"], self.recipe.checkpoint.keep_every)

    def _budget_is_spent(self) -> bool:
        return self._spent() >= 1

    def _spent(self) -> float:
        outdated = self.row["step"] == self._outdated_step
        return spent(self.recipe.budget, self.row | {"eval/reward": None} if outdated else self.row)


def _is_multiple(step: int, every: int) -> bool:
    return step % every == 0 if every else step == 0


def _agree(one: Best, other: Best) -> bool:
    """Return whether two scores are equal, apart from rounding differences between machines."""
    (failed, reward), (other_failed, other_reward) = _ranking_key(one), _ranking_key(other)
    return (one.eval, failed) == (other.eval, other_failed) and math.isclose(
        reward, other_reward, rel_tol=_RELATIVE_TOLERANCE
    )


def _beyond_chance(score: Best, row: Row) -> bool:
    """Return whether two scores differ by more than rounding or a non-deterministic task can explain."""
    old, new = score.reward, row["eval/reward"]
    if old is None or new is None:
        return False
    return not math.isclose(
        old, new, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_NOISE_MARGIN * (row.get("eval/stderr") or 0.0)
    )


def _ranking_key(score: Best) -> tuple[int, float]:
    # Failures count first: the mean of the remaining episodes flatters a model that fails the hard ones.
    return -score.failed, -math.inf if score.reward is None else score.reward
