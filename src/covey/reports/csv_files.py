"""Comparisons as CSV, with numbers in full: a row for each group, for each seed or for each evaluation."""

import csv
import io
import math
from collections.abc import Callable, Iterator, Sequence

from covey.errors import printable
from covey.reports.aggregates import Aggregate, interquartile_mean, median
from covey.reports.groups import Comparison, Group
from covey.reports.runs import COUNTERS, Run
from covey.reports.time_to_score import COSTS, cost, target

Cell = str | float | None
Rows = Callable[[Group, float | None], Iterator[dict[str, Cell]]]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def groups(comparisons: Sequence[Comparison], score: float | None) -> bytes:
    return _file(comparisons, score, _group_row)


def seeds(comparisons: Sequence[Comparison], score: float | None) -> bytes:
    return _file(comparisons, score, _seed_rows)


def curves(comparisons: Sequence[Comparison], score: float | None) -> bytes:
    return _file(comparisons, score, _evaluation_rows)


def _file(comparisons: Sequence[Comparison], score: float | None, rows_of: Rows) -> bytes:
    """Start each row with the task, the group's label, and the settings that tell the groups apart."""
    keys = dict.fromkeys(key for one in comparisons for key in (*one.variant, *one.axes))
    keys = {key: None for key in keys if any(key in run.settings for one in comparisons for run in one.runs)}
    rows: list[dict[str, Cell]] = []
    for comparison in comparisons:
        aim = target(comparison, score)
        for group in comparison.groups:
            start = {"task": comparison.title, "settings": group.label} | {
                x: _setting(group, x) for x in keys
            }
            rows += [start | row for row in rows_of(group, aim.score if aim and group.trains else None)]
    text = io.StringIO()
    csv.writer(text).writerows(map(_spelt, row) for row in [rows[0], *map(dict.values, rows)])
    return text.getvalue().encode()


def _group_row(group: Group, score: float | None) -> Iterator[dict[str, Cell]]:
    row: dict[str, Cell] = {"seeds": group.seeds, "mean": group.score.mean if group.score else None}
    for name, aggregate in (("iqm", interquartile_mean), ("median", median)):
        row |= _with_interval(name, aggregate(group.rewards) if group.rewards else None)
    row |= {"before": group.mean("eval/reward", before=True)} | {key: group.mean(key) for key in COUNTERS}
    costs = {} if score is None else {x: [cost(run, score, x) for run in group.each_seed] for x in COSTS}
    reached = sum(map(math.isfinite, costs["samples"])) if costs else None
    row |= {"score": score, "reached": reached}
    row["not_reached"] = None if reached is None else len(group.each_seed) - reached
    for counter in COSTS:
        row |= _with_interval(f"{counter}_to_score", median(costs[counter]) if costs else None)
    yield row | {"notes": ", ".join(group.remarks())}


def _seed_rows(group: Group, score: float | None) -> Iterator[dict[str, Cell]]:
    for run in group.each_seed:
        last = run.evaluations[-1] if run.evaluations else {}
        yield {
            **_identity(group, run),
            "reward": last.get("eval/reward"),
            "stderr": last.get("eval/stderr"),
            "before": run.baseline.get("eval/reward"),
            **{key: last.get(key) for key in COUNTERS},
            "score": score,
            **{f"{x}_to_score": None if score is None else cost(run, score, x) for x in COSTS},
            "failed_episodes": run.failed,
        }


def _evaluation_rows(group: Group, score: float | None) -> Iterator[dict[str, Cell]]:
    for run in group.each_seed:
        for row in run.evaluations or [{}]:
            yield {
                **_identity(group, run),
                **{key: row.get(key) for key in COUNTERS},
                "reward": row.get("eval/reward"),
                "stderr": row.get("eval/stderr"),
                "failed_episodes": row.get("eval/failed", 0),
            }


def _identity(group: Group, run: Run) -> dict[str, Cell]:
    return {"run": run.name, "seed": run.seed, "finished": run.finished, "counted": run in group.scored}


def _with_interval(name: str, aggregate: Aggregate | None) -> dict[str, Cell]:
    values = map(float, aggregate) if aggregate else [None] * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _setting(group: Group, key: str) -> Cell:
    value = group.runs[0].settings.get(key)
    return value if isinstance(value, int | float) else group.settings.get(key)


def _spelt(cell: Cell) -> Cell:
    if isinstance(cell, str):
        # A spreadsheet would run such text as a formula, unless an apostrophe comes first.
        return "'" * cell.lstrip(" \n").startswith(_FORMULA_STARTS) + printable(cell)
    return None if cell is None or math.isnan(cell) else cell
