"""Saying early, and once, when a run's metrics show that it cannot learn."""

import logging
from collections.abc import Mapping

from covey.run.protocols import Check, Row

log = logging.getLogger(__name__)


def members_failed(row: Row) -> str | None:
    if not row.get("train/failed"):
        return None
    return (
        f"At step {row['step']}, {row['train/failed']} of the episodes failed or gave NaN. "
        "Their members rank last, and train/failed counts them."
    )


class Diagnostics:
    def __init__(self, checks: Mapping[Check, int]) -> None:
        self._patience = checks
        self._streaks = dict.fromkeys(self._patience, 0)

    def examine(self, row: Row) -> None:
        for check in list(self._streaks):
            finding = check(row)
            self._streaks[check] = self._streaks[check] + 1 if finding else 0
            if self._streaks[check] >= min(row["step"], self._patience[check]):
                log.warning(finding)
                del self._streaks[check]
