"""Comparisons as rows of text, for the page and for the terminal. The first row is the heading."""

import math

from covey.reports.aggregates import ENOUGH_SEEDS, interquartile_mean, median
from covey.reports.groups import Comparison, Group
from covey.reports.rewards import short
from covey.reports.runs import Run
from covey.reports.time_to_score import COSTS, cost
from covey.run.progress import figure

Table = list[list[str]]

_LANGUAGE = ("exact", "length", "truncated", "format", "kl")
_NOT_REACHED = "not reached"


def ranking(comparison: Comparison) -> Table:
    spreads = ("each seed", "IQM [95%]", "median [95%]")
    heading = ["rank", "settings", "seeds", "mean reward", *spreads, "before", "steps", "samples", "seconds"]
    rows = [
        [
            str(rank) if group.finished else "-",
            group.label,
            str(group.seeds),
            figure(group.score.mean) if group.score else "none",
            *_spreads(group),
            number(group.mean("eval/reward", before=True)),
            *(f"{group.mean(key) or 0:,.0f}" for key in ("step", "samples", "seconds")),
            ", ".join(group.remarks()),
        ]
        for rank, group in enumerate(comparison.groups, 1)
    ]
    return _without_empty_columns([[*heading, "notes"], *rows])


def times_to_score(comparison: Comparison, score: float) -> Table:
    rows = []
    for group in (group for group in comparison.groups if group.trains):
        reached = sum(math.isfinite(cost(run, score, "step")) for run in group.each_seed)
        costs = [cell for counter in COSTS for cell in _costs(group, score, counter)]
        rows.append([group.label, f"{reached} of {len(group.each_seed)}", *costs])
    heading = [words for counter in COSTS for words in (f"median {counter}", "each seed")]
    return _without_empty_columns([["settings", "reached", *heading], *rows])


def settings(comparison: Comparison) -> Table:
    """Tabulate the settings that differ, with a row for each group or for each key, whichever are more."""
    keys = [key for key in comparison.differing if not _comes_with_method(comparison, key)]
    rows = [[group.label, *(group.settings.get(key, "") for key in keys)] for group in comparison.groups]
    table = [["", *keys], *rows] if keys else []
    return [*map(list, zip(*table, strict=True))] if len(keys) > len(rows) else table


def method_settings(comparison: Comparison) -> Table:
    """Tabulate the settings that `settings` leaves out."""
    keys = [key for key in comparison.differing if _comes_with_method(comparison, key)]
    rows = {
        (_method(group), key, group.settings[key]): None
        for group in comparison.groups
        for key in keys
        if key in group.settings
    }
    return [["method", "setting", "value"], *map(list, rows)] if rows else []


def behaviour(comparison: Comparison) -> Table:
    """Tabulate a language run's metrics, or a control task's figures, before and after training."""
    known = {key for run in comparison.runs for key in run.metrics()}
    names, prefix = (_LANGUAGE, "eval/parts/") if "eval/truncated" in known else (("success",), "eval/mean/")
    keys = [f"eval/{name}" for name in names if f"eval/{name}" in known]
    if not (keys := keys + sorted(key for key in known if key.startswith(prefix))):
        return []
    rows = [[group.label, *(_change(group, key) for key in keys)] for group in comparison.groups]
    return [["", *(key.removeprefix("eval/") for key in keys)], *rows]


def runs(comparison: Comparison) -> Table:
    rows = [
        [
            run.name,
            group.label,
            str(run.seed),
            f"{run.last['step']:,}",
            number(run.evaluations[-1]["eval/reward"] if run.evaluations else None),
            number(max((row["eval/reward"] for row in run.evaluations), default=None)),
            "finished" if run.finished else "under way, or stopped",
        ]
        for group in comparison.groups
        for run in group.runs
    ]
    return [["folder", "settings", "seed", "step", "last reward", "best reward", ""], *rows]


def number(value: float | None) -> str:
    return "" if value is None else figure(value)


def _spreads(group: Group) -> list[str]:
    """Return the cells for each seed, the IQM and the median. Which are filled depends on the seeds."""
    if group.seeds >= ENOUGH_SEEDS:
        return ["", interquartile_mean(group.rewards).spelt(figure), median(group.rewards).spelt(figure)]
    if group.seeds == 1 and group.score and group.score.size > 1:
        return [f"{group.score} over episodes", "", ""]
    return [", ".join(map(figure, group.rewards)), "", ""]


def _costs(group: Group, score: float, counter: str) -> list[str]:
    """Return the median cost of reaching `score` and, for a few seeds, the cost of each."""

    def spell(value: float) -> str:
        if math.isinf(value):
            return _NOT_REACHED
        return figure(value) if counter == "seconds" else f"{value:,.0f}"

    def own(run: Run) -> str:
        value = cost(run, score, counter)
        return spell(value) + (f" in {spell(run.last[counter])}" if math.isinf(value) else "")

    if len(runs := group.each_seed) == 1:
        return [own(runs[0]), ""]
    middle = median([cost(run, score, counter) for run in runs]).spelt(spell)
    return [middle, "; ".join(map(own, runs)) if len(runs) < ENOUGH_SEEDS else ""]


def _comes_with_method(comparison: Comparison, key: str) -> bool:
    """Return whether a setting differs only in that some methods lack it."""
    methods = {_method(group) for group in comparison.groups if key in group.settings}
    values = {group.settings.get(key) for group in comparison.groups if _method(group) in methods}
    return key.startswith("method.") and len(values) == 1


def _method(group: Group) -> str:
    return short("method.name", group.settings.get("method.name", ""))


def _without_empty_columns(table: Table) -> Table:
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [*map(list, zip(*columns, strict=True))]


def _change(group: Group, key: str) -> str:
    after = number(group.mean(key))
    return f"{number(group.mean(key, before=True))} → {after}" if after and group.mean("step") else after
