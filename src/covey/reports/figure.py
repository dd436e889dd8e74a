"""The figure for a paper: each task's held-out reward against samples and time, and its last rewards."""

import io
import textwrap
from collections.abc import Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from covey.errors import printable
from covey.reports.aggregates import ENOUGH_SEEDS, interquartile_mean
from covey.reports.charts import COLOURS, colour
from covey.reports.groups import Comparison, Group
from covey.reports.runs import Column
from covey.reports.series import AXES, series
from covey.reports.time_to_score import budgeted

Colours = dict[Group, str]

_GROUPS = len(COLOURS)  # the most that a row shows
_LOGARITHMIC = 20  # the ratio of the longest group to the shortest beyond which an axis is logarithmic
_WIDTH, _HEIGHT, _LINE = 6.75, 2.2, 0.15  # inches: two columns of a paper, a task's panels, a line of text
_CHARACTERS, _HANDLE = 105, 12  # the width of the figure, and of a legend's line and gaps, in characters
# matplotlib takes the embedding of fonts only from its settings. They hold while the figure is drawn.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "covey",  # the same runs give the same file
    "pdf.fonttype": 42,  # TrueType, since many publishers refuse Type 3
    "text.parse_math": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
}


def draw(comparisons: Sequence[Comparison], score: float | None, file_format: str) -> bytes:
    """Return an "svg" or a "pdf" file with a row for each comparison, of its leading groups."""
    with matplotlib.style.context(["default", _STYLE]):
        heights = [_height(one.title, one.groups[:_GROUPS]) for one in comparisons]
        figure = Figure((_WIDTH, sum(heights)), layout="constrained")
        rows = figure.subfigures(len(comparisons), squeeze=False, height_ratios=heights)[:, 0]
        colours = _colours([one.groups[:_GROUPS] for one in comparisons])
        for row, comparison in zip(rows, comparisons, strict=True):
            own = budgeted(comparison)
            aim = own.score if own and score is None else score
            _draw_task(row, comparison.title, comparison.groups[:_GROUPS], colours, aim)
        metadata = {"Creator": "Covey report", "Date" if file_format == "svg" else "CreationDate": None}
        figure.savefig(file := io.BytesIO(), format=file_format, metadata=metadata)
    return file.getvalue()


def _colours(rows: Sequence[Sequence[Group]]) -> Colours:
    """Give a label the same colour on every task, if there are colours enough."""
    labels = list(dict.fromkeys(group.label for groups in rows for group in groups))
    return {
        group: colour(labels.index(group.label) if len(labels) <= len(COLOURS) else position)
        for groups in rows
        for position, group in enumerate(groups)
    }


def _draw_task(
    row: SubFigure, title: str, groups: Sequence[Group], colours: Colours, score: float | None
) -> None:
    *curves, last = panels = row.subplots(1, 3, sharey=True, width_ratios=[3, 3, 1 + len(groups) / 9])
    row.suptitle(_wrapped(title), fontsize="medium", fontweight="bold")
    panels[0].set_ylabel("held-out reward")
    for axes, against in zip(curves, ("samples", "seconds"), strict=True):
        _draw_curves(axes, groups, colours, against)
    _draw_last_rewards(last, groups, colours)
    for axes in panels if score is not None else ():
        axes.axhline(score, color="grey", linewidth=0.7, linestyle=":", zorder=1)
    handles = [
        Line2D([], [], color=colours[group], linestyle="-" if group.trains else "--") for group in groups
    ]
    labels, columns = _legend(groups)
    legend = row.legend(
        handles, ["?"] * len(labels), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # matplotlib 3.9 would leave out a label that starts with an underscore


def _draw_curves(axes: Axes, groups: Sequence[Group], colours: Colours, against: str) -> None:
    found = list(series(groups, "eval/reward", against))
    grids = [one.x[one.x > 0] for one in found if one.group.trains and one.x[-1] > 0]
    bends = _set_scale(axes, grids, against)

    def bent(x: Column, *ys: Column) -> list[Column]:
        finer = np.union1d(x, bends[(x[0] < bends) & (bends < x[-1])])
        return [finer, *(np.interp(finer, x, y) for y in ys)]

    for _, group, seeds, x, (iqm, low, high) in found:
        shade = colours[group]
        if not group.trains:
            axes.axhline(iqm[-1], color=shade, linewidth=1.2, linestyle="--")
            continue
        if banded := group.seeds >= ENOUGH_SEEDS:
            finer, low, high = bent(x, low, high)
            axes.fill_between(finer, low, high, color=shade, alpha=0.18, linewidth=0)
        for run, line in seeds.items():
            style = "." if len(line[0]) == 1 else "-" if run.finished else ":"
            axes.plot(*bent(*line), style, color=shade, linewidth=0.6, alpha=0.3 if banded else 0.6)
        axes.plot(*bent(x, iqm), color=shade, linewidth=1.6, zorder=3)
    axes.set_xlim(left=bends[0] if len(bends) else 0)


def _set_scale(axes: Axes, grids: list[Column], against: str) -> Column:
    """Choose the x axis. ES may take a hundred times the samples of RL, which a linear axis would hide.

    Return where lines need more points: a straight one on a logarithmic axis would show gains too early.
    """
    ends, bends = [x[-1] for x in grids] or [1], np.empty(0)
    if max(ends) > _LOGARITHMIC * min(ends):
        axes.set(xscale="log", xlabel=f"{AXES[against]} (log scale)")
        axes.minorticks_off()
        bends = np.geomspace(min(x[0] for x in grids) / 3, max(ends), 100)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=against == "samples"))
        axes.set_xlabel(AXES[against])
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if against == "samples" else "{x:g}")
    return bends


def _draw_last_rewards(axes: Axes, groups: Sequence[Group], colours: Colours) -> None:
    for position, group in enumerate(groups):
        if not (rewards := group.rewards):
            continue
        shade, (iqm, low, high) = colours[group], interquartile_mean(rewards)
        if len(rewards) >= ENOUGH_SEEDS:
            axes.fill_between([position - 0.35, position + 0.35], low, high, color=shade, alpha=0.18, lw=0)
        places = position + np.linspace(-0.35, 0.35, len(rewards) + 2)[1:-1]
        axes.plot(places, rewards, "o", color=shade, markersize=3, alpha=0.7, markeredgewidth=0)
        axes.plot([position - 0.35, position + 0.35], [iqm, iqm], color=shade, solid_capstyle="butt")
    axes.set(xlim=(-0.6, len(groups) - 0.4), xticks=[], xlabel="last evaluation")


def _legend(groups: Sequence[Group]) -> tuple[list[str], int]:
    """Return the labels, and the number of columns that fit."""
    labels = [
        f"{group.label} ({group.seeds} seed{'s' * (group.seeds != 1)})" if group.trains else group.label
        for group in groups
    ]
    labels = [
        _wrapped(label + "".join(f", {remark}" for remark in group.caveats()))
        for label, group in zip(labels, groups, strict=True)
    ]
    widths = [len(label) + _HANDLE for label in labels]
    return labels, len(labels) if sum(widths) <= _CHARACTERS else max(1, _CHARACTERS // max(widths))


def _height(title: str, groups: Sequence[Group]) -> float:
    labels, columns = _legend(groups)
    lines = "\n".join([_wrapped(title), *labels[::columns]]).count("\n") + 1
    return _HEIGHT + _LINE * (lines - 1)


def _wrapped(words: str) -> str:
    return textwrap.fill(printable(words), _CHARACTERS - _HANDLE, max_lines=4, placeholder=" …")
