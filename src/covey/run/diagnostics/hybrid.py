"""Checks that find, in a run's metrics, what is wrong with a hybrid."""

from covey.run.diagnostics.monitor import lasting
from covey.run.diagnostics.shared import HELD_OUT
from covey.run.protocols import Checks, Row


def _failed(row: Row) -> str | None:
    if not row["train/failed"]:
        return None
    return (
        f"At step {row['step']}, {row['train/failed']} of the episodes failed or gave NaN. A member that "
        "fails while it is scored ranks last, and RL never sees such actions. train/failed counts them."
    )


def _diverged(row: Row) -> str | None:
    if not row["train/diverged"]:
        return None
    return (
        f"At step {row['step']}, the loss or the weights of {row['train/diverged']} of the members became "
        "NaN or infinite. They were replaced, and train/diverged counts them. If it goes on, lower the "
        "learning rate."
    )


def _flat(row: Row) -> str | None:
    if not row["train/flat"]:
        return None
    return (
        f"At step {row['step']} the members all earned the same (mean reward {row['train/reward']:.6g}), so "
        "selection has nothing to go by. If that is not the task's best, try a denser reward or more noise."
    )


CHECKS: Checks = {
    "episodes failed": lasting(_failed),
    "diverged": lasting(_diverged),
    "flat rewards": lasting(_flat, 3),
    **HELD_OUT,
}
