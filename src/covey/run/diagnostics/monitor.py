"""Warns early, and only once for each fault, when a run's metrics show that it cannot learn."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from covey.run.protocols import Check, Checks, Row
from covey.system.files import Record

# Settings are judged only in this many first steps. Later, a run that has converged would look faulty.
EARLY_STEPS = 10
_MAX_ROWS = 256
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
        self._rows = deque(earlier, _MAX_ROWS)

    def rescored(self, step: int) -> None:
        """Forget the earlier evaluations, which are not comparable with those after `step`."""
        self._rows = deque((row | {"eval/reward": None} for row in self._rows), _MAX_ROWS)
        if not any(finding.fault == _RESCORED for finding in self.findings):
            text = f"After step {step} the episodes or their scoring changed, so the scores do not pair."
            self.findings.append(Finding(step=step, fault=_RESCORED, text=text))

    def check_row(self, row: Row) -> bool:
        """Run the checks with a new row, and return whether they found a new fault."""
        if self._rows and self._rows[-1]["step"] == row["step"]:
            self._rows.pop()
        self._rows.append(row)
        found = {fault: text for fault, check in self._checks.items() if (text := check(self._rows))}
        for fault, text in found.items():
            log.warning(text)
            self.findings.append(Finding(step=row["step"], fault=fault, text=text))
            del self._checks[fault]
        return bool(found)


def lasting(check: Callable[[Row], str | None], steps: int = 1, at_least: int = 1) -> Check:
    """Return a check that fires when `check` holds for `steps` steps in a row, or for all steps so far.

    It never fires before step `at_least`.
    """

    def check_recent(rows: Sequence[Row]) -> str | None:
        recent = (row for row in islice(reversed(rows), steps) if row["step"])
        return check(rows[-1]) if rows[-1]["step"] >= at_least and all(map(check, recent)) else None

    return check_recent


def early_rows(rows: Sequence[Row]) -> list[Row]:
    """Return the rows from step 0 if the run is within its first steps and has trained, or else []."""
    return list(rows) if 0 < rows[-1]["step"] <= EARLY_STEPS else []
