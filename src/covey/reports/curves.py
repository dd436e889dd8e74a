"""Curves of a metric against steps, samples or time, averaged over the seeds of each group."""

from collections.abc import Sequence

import numpy as np

from covey.reports.charts import Chart, Trace, chart, colour, numbers, text
from covey.reports.groups import Group
from covey.reports.intervals import t_multiplier
from covey.reports.runs import Column

AXES = {"step": "steps", "samples": "samples", "seconds": "wall clock of training, s"}
_POINTS, _POINTS_IN_ALL = 200, 3000  # the most points in a line, and in a chart


def curve(title: str, groups: Sequence[Group], key: str, against: str = "step") -> Chart | None:
    points = int(np.clip(_POINTS_IN_ALL // len(groups), 10, _POINTS))
    lines, levels, seen = [], [], []
    for position, group in enumerate(groups):
        series = [_downsampled(*run.series(key, against), points) for run in group.scored or group.runs]
        if not (series := [(x, y) for x, y in series if len(x)]):
            continue
        seen += [bound(y) for _, y in series for bound in (min, max)]
        if group.runs[0].trains:
            x, mean, margin = _pooled(series, points)
            if len(series) == 1 and key == "eval/reward":
                run = group.scored[0]
                counts = run.evaluations[-1].get("eval/episodes", 1)
                errors = run.series("eval/stderr", against)
                margin = np.interp(x, *errors) * t_multiplier(counts) if len(errors[0]) else margin
            lines += _line(group, position, x, mean, margin)
        else:
            levels.append((group, position, series[0][1][-1]))
    if not seen:
        return None
    ends = np.array([0, max((max(line["x"]) for line in lines), default=1)])
    for group, position, level in levels:
        lines += _line(group, position, ends, np.full(2, level), np.full(2, np.nan), "dash")
    # The range ignores the intervals: that of two seeds is so wide that it would flatten every line.
    pad = (max(seen) - min(seen)) / 5 or 1
    return chart(title, lines, AXES[against], yaxis={"range": numbers([min(seen) - pad, max(seen) + pad])})


def _downsampled(x: Column, y: Column, points: int) -> tuple[Column, Column]:
    """Average neighbouring points, and keep the first and last as they are."""
    if len(x) <= points:
        return x, y
    starts = np.append(0, np.linspace(1, len(x) - 1, points - 1).astype(int))
    sizes = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes


def _pooled(series: list[tuple[Column, Column]], points: int) -> tuple[Column, Column, Column]:
    """Return a common x grid, with the mean over seeds and half of its interval.

    A seed that has ended keeps its last value. Otherwise the mean would jump to that of the longer runs.
    """
    grid = np.unique(np.concatenate([x for x, _ in series]))
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, points).round().astype(int))]
    values = np.array([np.interp(grid, x, y) for x, y in series])
    count = len(series)
    margin = values.std(axis=0, ddof=1) / np.sqrt(count) * t_multiplier(count) if count > 1 else grid * np.nan
    return grid, values.mean(axis=0), margin


def _line(
    group: Group, position: int, x: Column, mean: Column, margin: Column, dash: str = "solid"
) -> list[Trace]:
    line = {
        "name": text(group.label),
        "meta": position,
        "x": numbers(x),
        "y": numbers(mean),
        "mode": "lines" if len(x) > 12 or dash != "solid" else "lines+markers",
        "line": {"color": colour(position), "width": 2, "dash": dash},
    }
    if not (known := np.isfinite(margin)).any():
        return [line]
    x, low, high = x[known], (mean - margin)[known], (mean + margin)[known]
    band = {"x": numbers([*x, *x[::-1]]), "y": numbers([*low, *high[::-1]]), "meta": position, "mode": "none"}
    return [band | {"fill": "toself", "fillcolor": f"{colour(position)}22", "hoverinfo": "skip"}, line]
