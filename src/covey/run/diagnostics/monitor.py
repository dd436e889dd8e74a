"""Saying early, and once, when a run's metrics show that it cannot learn."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from covey.run.protocols import Check, Checks, Row
from covey.system.files import Record

OPENING = 10  # the steps in which settings are judged; later, a run that has converged would look ill
_REMEMBERED = 256  # rows
_RESCORED = "evaluation changed"

log = logging.getLogger(__name__)


class Finding(Record):
    step: int
    fault: str
    text: str


class Diagnostics:
    def __init__(self, checks: Checks, findings: Iterable[Finding], earlier: Iterable[Row]) -> None:
        self.findings = list(findings)
        found = {finding.fault for finding in self.findings}
        self._checks = {fault: check for fault, check in checks.items() if fault not in found}
        self._rows = deque(earlier, _REMEMBERED)

    def rescored(self, step: int) -> None:
        """Earlier evaluations were of other episodes, so they are no evidence."""
        self._rows = deque((row | {"eval/reward": None} for row in self._rows), _REMEMBERED)
        if not any(finding.fault == _RESCORED for finding in self.findings):
            text = f"After step {step} the episodes or their scoring changed, so the scores do not pair."
            self.findings.append(Finding(step=step, fault=_RESCORED, text=text))

    def check_row(self, row: Row) -> bool:
        """Whether it shows anything new."""
        if self._rows and self._rows[-1]["step"] == row["step"]:
            self._rows.pop()
        self._rows.append(row)
        found = {fault: text for fault, check in self._checks.items() if (text := check(self._rows))}
        for fault, text in found.items():
            log.warning(text)
            self.findings.append(Finding(step=row["step"], fault=fault, text=text))
            del self._checks[fault]
        return bool(found)


def lasting(check: Callable[[Row], str | None], steps: int = 1) -> Check:
    """What holds for that many steps in a row, or for all so far."""

    def check_row(rows: Sequence[Row]) -> str | None:
        recent = (row for row in islice(reversed(rows), steps) if row["step"])
        return check(rows[-1]) if rows[-1]["step"] and all(map(check, recent)) else None

    return check_row


def opening(rows: Sequence[Row]) -> list[Row]:
    """The rows from step 0 on, while the run is young and has trained. Otherwise none."""
    return list(rows) if 0 < rows[-1]["step"] <= OPENING else []
