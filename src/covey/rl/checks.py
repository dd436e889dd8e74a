"""Warnings about an RL run, from its recipe and from its metrics."""

import logging

from covey.recipe.settings import BudgetSettings
from covey.rl.iteration import first_update
from covey.rl.learner import Learner
from covey.run.diagnostics.monitor import lasting
from covey.run.diagnostics.shared import HELD_OUT
from covey.run.protocols import Checks, Row

log = logging.getLogger(__name__)


def steps_in(budget: BudgetSettings, samples_per_step: int) -> int:
    """Return the most steps that the budget allows, or 0 if it limits neither steps nor samples."""
    limits = budget.steps, None if budget.samples is None else -(-budget.samples // samples_per_step)
    return min((limit for limit in limits if limit is not None), default=0)


def warn_if_idle(learner: Learner, steps: int, table: str = "method") -> None:
    for key, idle in (("warmup", first_update(learner)), ("hold", learner.steps_for(learner.hold))):
        if 0 < steps <= idle:
            log.warning(
                f"The budget ends within {table}.{key} = {getattr(learner, key):,} samples, so RL will not "
                f"change the policy. Raise the budget, or lower {table}.{key}."
            )


def _flat(row: Row) -> str | None:
    if not row["train/flat"]:
        return None
    return (
        f"Up to step {row['step']}, every episode has earned the same reward, {row['train/reward']:.6g}, so "
        "there is nothing to learn from. If that is not the task's best, exploration has not found a better "
        "one yet: try a denser reward, or explore more by the method's noise, entropy or epsilon."
    )


def _failed(row: Row) -> str | None:
    if not row["train/failed"]:
        return None
    return (
        f"At step {row['step']}, {row['train/failed']} of the episodes failed or gave NaN. The learner never "
        "sees the actions that failed, and train/failed counts the episodes."
    )


def _stopped(row: Row) -> str | None:
    if row.get("train/lr") != 0:
        return None
    return (
        f"At step {row['step']} the learning rate is 0, so nothing more is learnt. Train a new run with a "
        "larger method.lr_schedule.steps; model.init can start it from this one."
    )


CHECKS: Checks = {
    "flat rewards": lasting(_flat),
    "episodes failed": lasting(_failed),
    "lr is 0": lasting(_stopped),
    **HELD_OUT,
}
