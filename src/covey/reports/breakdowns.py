"""Charts of how runs ended: by setting, by turn, by kind of invalid move, and by time spent."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from covey.reports.charts import Chart, chart, colour, numbers, text
from covey.reports.groups import Comparison, Group
from covey.reports.runs import Run
from covey.reports.tables import number

_MAX_HEAT_MAPS = 6
_SHADES = ("#1f3b57", "#3f78a8", "#8fb8d8", "#d9a441", "#b5651d", "#6b8f71", "#9a9a9a", "#d0d0d0")


def heat_maps(comparison: Comparison) -> Iterator[Chart]:
    groups = [group for group in comparison.groups if group.trains]
    for x_key, y_key in itertools.islice(itertools.combinations(comparison.axes, 2), _MAX_HEAT_MAPS):
        cells = defaultdict(list)
        for group in groups:
            if group.score:
                cell = group.settings.get(x_key, "unset"), group.settings.get(y_key, "unset")
                cells[cell].append(group.score.mean)
        xs, ys = (sorted({cell[axis] for cell in cells}, key=_by_size) for axis in (0, 1))
        means = [[fmean(cells[x, y]) if (x, y) in cells else None for x in xs] for y in ys]
        trace = {"type": "heatmap", "x": [*map(text, xs)], "y": [*map(text, ys)], "colorscale": "Viridis"}
        labels = {"text": [[*map(number, row)] for row in means], "texttemplate": "%{text}"}
        title = "Last reward, mean over the other settings" if len(comparison.axes) > 2 else "Last reward"
        kind = {"type": "category", "showgrid": False}
        yield chart(
            title, [trace | labels | {"z": [*map(numbers, means)]}], x_key, y_key, xaxis=kind, yaxis=kind
        )


def turns(comparison: Comparison, metrics: set[str]) -> Iterator[Chart]:
    counts = defaultdict(list)
    for match in filter(None, map(re.compile(r"eval/turn-(\d+)/(.+)").fullmatch, sorted(metrics))):
        counts[match[2]].append(int(match[1]))
    for name, known in counts.items():
        traces = [
            {
                "name": text(title),
                "meta": position,
                "x": sorted(known),
                "y": numbers([group.mean(f"eval/turn-{turn}/{name}", before) for turn in sorted(known)]),
                "mode": "lines+markers",
                "line": {"color": colour(position), "dash": "dot" if before else "solid"},
            }
            for position, group, before, title in _before_and_after(comparison)
        ]
        yield chart(f"{name} by turn (dotted: before)", traces, "turn", xaxis={"dtick": 1})


def invalid_moves(comparison: Comparison, metrics: set[str]) -> Iterator[Chart]:
    if keys := sorted(key for key in metrics if key.startswith("eval/invalid")):
        traces = [
            {
                "type": "bar",
                "name": text(title),
                "meta": position,
                "x": [text(key.removeprefix("eval/").removeprefix("invalid_")) for key in keys],
                "y": numbers([group.mean(key, before) for key in keys]),
                "marker": {"color": colour(position), "opacity": 0.35 if before else 1},
            }
            for position, group, before, title in _before_and_after(comparison)
        ]
        yield chart("Kinds of invalid move (pale: before)", traces, "", "share of turns")


def time_spent(comparison: Comparison) -> Chart:
    spent = [[_activities(run) for run in group.runs] for group in comparison.groups]
    names = sorted(
        {name for runs in spent for run in runs for name in run}, key=lambda x: ("training" not in x, x)
    )
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": text(name),
            "x": numbers([fmean(run.get(name, 0) for run in runs) for runs in spent]),
            "y": [text(group.label) for group in comparison.groups],
            "marker": {"color": shade},
        }
        for name, shade in zip(names, itertools.cycle(_SHADES))
    ]
    return chart(
        "Seconds of a run",
        traces,
        yaxis={"autorange": "reversed", "type": "category"},
        barmode="stack",
        showlegend=True,
        legend={"traceorder": "normal"},
        height=max(200, 60 + 24 * len(spent)),
    )


def _activities(run: Run) -> dict[str, float]:
    seconds = {
        name.replace("/", ": "): x for name, x in (run.seconds or {"training": run.last["seconds"]}).items()
    }
    if parts := [x for name, x in seconds.items() if name.startswith("training: ")]:
        seconds["training: updates and the rest"] = seconds.pop("training") - sum(parts)
    return seconds


def _before_and_after(comparison: Comparison) -> Iterator[tuple[int, Group, bool, str]]:
    """Yield (position, group, before, title) for each group's end and, if it trained, its start."""
    for position, group in enumerate(comparison.groups):
        if group.mean("step"):
            yield position, group, True, f"{group.label}, before"
        yield position, group, False, group.label


def _by_size(value: str) -> tuple[float, str]:
    first = re.match(r"\[?(-?\d+\.?\d*(e[+-]?\d+)?)", value)
    return float(first[1]) if first else 0, value
