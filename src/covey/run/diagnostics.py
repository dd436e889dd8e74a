"""Saying early, and once, when a run's metrics show that it cannot learn."""

import logging
from collections.abc import Callable

from covey.run.protocols import Row

log = logging.getLogger(__name__)


def _flat(row: Row) -> str | None:
    if not row.get("train/flat"):
        return None
    return (
        f"At step {row['step']} every member had the same fitness (mean reward {row['train/reward']:.6g}), "
        "so the weights did not move. If that is not the task's best, members act too much alike or the "
        "reward ignores them: try a larger method.sigma or a denser reward, or method.shift = 0 if the "
        "reward is only for surviving."
    )


def _failed(row: Row) -> str | None:
    if not row.get("train/failed"):
        return None
    return (
        f"At step {row['step']}, {row['train/failed']} of the episodes failed or gave NaN. "
        "Their members rank last, and train/failed counts them."
    )


class Diagnostics:
    def __init__(self) -> None:
        self._checks: list[Callable[[Row], str | None]] = [_flat, _failed]

    def examine(self, row: Row) -> None:
        for check in list(self._checks):
            if finding := check(row):
                log.warning(finding)
                self._checks.remove(check)
