"""The page's charts of a metric against steps, samples or time."""

from collections.abc import Iterator, Sequence

import numpy as np

from covey.reports.charts import Chart, Trace, chart, colour, numbers, text
from covey.reports.groups import Group
from covey.reports.intervals import t_multiplier
from covey.reports.runs import Column
from covey.reports.series import AXES, GroupSeries, series

_MARKERS = 12  # the most points that a line marks


def curve(
    title: str, groups: Sequence[Group], key: str, against: str = "step", score: float | None = None
) -> Chart | None:
    """Chart each seed and each group's IQM, with a line across at `score`."""
    if not (found := list(series(groups, key, against))):
        return None
    trained = [one for one in found if one.group.trains]
    # Later traces lie on top, so no band or seed hides a group's line.
    traces = [trace for one in trained for trace in (*_band(one, key, against), *_seeds(one))]
    traces += [_line(one, one.x, one.iqm.value) for one in trained]
    ends = np.array([0, max((one.x[-1] for one in trained), default=1)])
    traces += [_line(one, ends, one.iqm.value[[-1, -1]], "dash") for one in found if not one.group.trains]
    across = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": score, "y1": score, "layer": "below"}
    shapes = [] if score is None else [across | {"line": {"color": "#5c6670", "width": 1, "dash": "dot"}}]
    # The range ignores the bands: that of two episodes is so wide that it would flatten every line.
    seen = np.concatenate([y for one in found for _, y in one.seeds.values()])
    pad = np.ptp(seen) / 15 or 1
    limits = numbers([seen.min() - pad, seen.max() + pad])
    return chart(title, traces, AXES[against], yaxis={"range": limits}, shapes=shapes)


def _line(one: GroupSeries, x: Column, y: Column, dash: str = "solid") -> Trace:
    measured = all(np.array_equal(x, own) for own, _ in one.seeds.values())
    return {
        "name": text(one.group.label),
        "meta": one.position,
        "x": numbers(x),
        "y": numbers(y),
        "mode": "lines+markers" if len(x) == 1 or (measured and len(x) <= _MARKERS) else "lines",
        "line": {"color": colour(one.position), "width": 2.5, "dash": dash},
    }


def _seeds(one: GroupSeries) -> Iterator[Trace]:
    for run, (x, y) in one.seeds.items() if len(one.seeds) > 1 else ():
        yield {
            "name": text(f"{one.group.label}, seed {run.seed}"),
            "meta": one.position,
            "legendgroup": "seeds",
            "x": numbers(x),
            "y": numbers(y),
            "mode": "lines" if len(x) > 1 else "markers",
            "opacity": 0.5 if np.isnan(one.iqm.low[0]) else 0.3,
            "line": {"color": colour(one.position), "width": 1, "dash": "solid" if run.finished else "dot"},
        }


def _band(one: GroupSeries, key: str, against: str) -> Iterator[Trace]:
    """Yield the 95% interval over enough seeds or, for a lone seed's reward, over its episodes."""
    x, (value, low, high) = one.x, one.iqm
    run, *others = one.seeds
    if key == "eval/reward" and not others and len((errors := run.series("eval/stderr", against))[0]):
        margin = np.interp(x, *errors) * t_multiplier(run.evaluations[-1].get("eval/episodes", 1))
        low, high = value - margin, value + margin
    if np.isfinite(low).all():
        yield {
            "meta": one.position,
            "x": numbers([*x, *x[::-1]]),
            "y": numbers([*low, *high[::-1]]),
            "mode": "none",
            "fill": "toself",
            "fillcolor": f"{colour(one.position)}22",
            "hoverinfo": "skip",
        }
