"""Finds runs, and reads what a comparison needs from each."""

import logging
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import UsageError
from covey.recipe.settings import BudgetSettings
from covey.recipe.validation import build, spell
from covey.reports.rewards import SCORING, Reward, differences, reward_of
from covey.run.folder import RunFolder
from covey.run.loop import finished
from covey.run.protocols import Row
from covey.run.provenance import Provenance
from covey.system import files

COUNTERS = ("step", "samples", "seconds")

log = logging.getLogger(__name__)

Column = NDArray[np.float64]  # NaN where a row has no value


class Run:
    """A run as a report sees it. The run may still be training, or may have been killed."""

    def __init__(self, path: Path, name: str) -> None:
        self.folder, self.name = RunFolder(path), name
        tables, index = self.folder.tables(), self.folder.index()
        self.settings = dict(_leaves(tables))
        self.findings, self.seconds = (index.findings, index.seconds) if index else ([], {})
        rows = self.folder.logged() or ([index.row] if index else [])
        try:
            scored = [row for row in rows if row.get("eval/reward") is not None]
            record, step = self.folder.provenance(), scored[-1]["step"] if scored else 0
            self.reward, since = self._last_reward(record, step)
            repeated = index and index.baseline
            if repeated and not any(finding.fault == "evaluation changed" for finding in self.findings):
                since = -1  # the models earned the same when they were scored again after the change
            if any(x.earlier_args is not None and not x.precedes(step) for x in record.changes):
                since = step  # no step has been scored with the run's present task.args yet
            self.evaluations = [row for row in scored if row["step"] > since]
            if not all(change.precedes(step) for change in record.changes):
                repeated = None  # no later step has been scored on that baseline's reward yet
            self.baseline = repeated or (scored[0] if scored and since < 0 else {})
            trained = [row for row in rows if row["step"] > record.last_step_of_other_args]
            self._columns = {
                "train": _columns(trained, "train/"),
                "eval": _columns(self.evaluations, "eval/"),
            }
            self.failed = next((x.get("eval/failed", 0) for x in reversed(rows) if "eval/reward" in x), 0)
            self.selections = [row for row in rows if "member/0/parent" in row]
            self.probe = next((row for row in rows[:2] if "probe/sigma" in row), None)
            self.last: Row = rows[-1] if rows else dict.fromkeys(COUNTERS, 0)
            self.seed = int(self.settings.get("seed", 0))
            self.budget = build(BudgetSettings, tables.get("budget", {}), "budget.")
            self.finished = finished(self.budget, self.last)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise files.damaged(self.folder.metrics_file, "has a line that is not a row of metrics") from None

    def _last_reward(self, record: Provenance, step: int) -> tuple[Reward, int]:
        """Return the reward that scored `step`, and the last step that had another reward, or else -1."""
        reward, since, unseen = reward_of(self.settings, record), -1, {}
        stages: list[str] = []
        for change in (change for change in record.changes if change.precedes(step)):
            before, reward = reward, reward_of(self.settings, change)
            explained = differences([before, reward])
            if explained or change.rescored:
                since = change.step - change.precedes(change.step)
            if change.earlier_args is not None:
                earlier = spell(tomllib.loads(change.earlier_args))
                stages = [*stages, f"{earlier} up to step {change.step}"]
            elif change.rescored and not explained:
                unseen = {SCORING: f"that of {self.name} after step {change.step}"}
        return reward | unseen | ({"task.args before": ", ".join(stages)} if stages else {}), since

    @property
    def trains(self) -> bool:
        return self.settings.get("budget.steps") != 0

    def metrics(self) -> set[str]:
        return {key for table in self._columns.values() for key, x in table.items() if np.isfinite(x).any()}

    def series(self, key: str, against: str) -> tuple[Column, Column]:
        table = self._columns[key.partition("/")[0]]
        known = np.isfinite(values := table.get(key, np.full(len(table[against]), np.nan)))
        return table[against][known], values[known]


def read(paths: Iterable[Path]) -> list[Run]:
    """Read the runs at `paths`. Each path is a run, or a folder of runs such as a sweep's."""
    found = {path.resolve(): path for given in paths for path in _find_runs(given.expanduser())}
    names = Counter(real.name for real in found)
    return [Run(path, real.name if names[real.name] == 1 else str(path)) for real, path in found.items()]


def _find_runs(path: Path, depth: int = 2) -> list[Path]:
    """Return the runs up to `depth` levels below `path`, which is enough for a folder of sweeps.

    If there are none, return `path` itself, so that the error message can name it.
    """
    try:
        if not depth or RunFolder(path).is_run() or not path.is_dir():
            return [path]
        folders = sorted(inner for inner in path.iterdir() if inner.is_dir())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    inside = [RunFolder(found) for folder in folders for found in _find_runs(folder, depth - 1)]
    # A run that is starting has run.json a moment before its recipe.
    complete = [run.path for run in inside if run.is_run() and run.recipe_file.exists()]
    if complete and (others := [str(run.path) for run in inside if run.path not in complete]):
        log.warning(f"These are not runs, and are left out: {', '.join(others)}")
    return complete or [path]


def _columns(rows: list[Row], prefix: str) -> dict[str, Column]:
    keys = [key for key in set().union(*rows) if key.startswith(prefix)]
    counters = {key: np.array([row[key] for row in rows], float) for key in COUNTERS}
    return counters | {key: np.array([row.get(key) for row in rows], float) for key in keys}


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
