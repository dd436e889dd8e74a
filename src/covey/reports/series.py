"""A metric over the course of training, for each seed of a group and aggregated over the seeds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from covey.reports.aggregates import Aggregate, interquartile_mean
from covey.reports.groups import Group
from covey.reports.runs import Column, Run

AXES = {"step": "steps", "samples": "samples", "seconds": "seconds of training"}
_POINTS, _POINTS_IN_ALL = 200, 4000  # the most points of a run, and of all the runs in a chart
_RESAMPLES = 2000


class GroupSeries(NamedTuple):
    position: int
    group: Group
    seeds: dict[Run, tuple[Column, Column]]  # x and y, of unfinished runs too
    x: Column
    iqm: Aggregate  # at each x, over the runs that count towards the group's score


def series(groups: Sequence[Group], key: str, against: str) -> Iterator[GroupSeries]:
    """Yield the series of each group that has the metric `key`."""
    points = int(np.clip(_POINTS_IN_ALL // sum(len(group.each_seed) for group in groups), 20, _POINTS))
    for position, group in enumerate(groups):
        lines = {run: _downsampled(*run.series(key, against), points) for run in group.each_seed}
        seeds = {run: (x, y) for run, (x, y) in lines.items() if len(x)}
        if counted := [seeds[run] for run in group.scored or seeds if run in seeds]:
            # An evaluation starts late only after a change of reward, so it says nothing of earlier steps.
            start = max(x[0] for x, _ in counted) if key.startswith("eval/") else 0
            yield GroupSeries(position, group, seeds, *_aggregated(counted, start, points))


def _downsampled(x: Column, y: Column, points: int) -> tuple[Column, Column]:
    """Average neighbouring points, and keep the first and last as they are."""
    if len(x) <= points:
        return x, y
    starts = np.append(0, np.linspace(1, len(x) - 1, points - 1).astype(int))
    sizes = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes


def _aggregated(lines: list[tuple[Column, Column]], start: float, points: int) -> tuple[Column, Aggregate]:
    """Interpolate the seeds to a common x grid, from `start` on.

    A seed that has ended keeps its last value. Otherwise the line would jump to that of the longer runs.
    """
    grid = np.unique(np.concatenate([x for x, _ in lines]))
    grid = grid[grid >= start]
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, points).round().astype(int))]
    return grid, interquartile_mean([np.interp(grid, x, y) for x, y in lines], _RESAMPLES)
