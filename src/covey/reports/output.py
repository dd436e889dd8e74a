"""Writes a report of runs: the page, a table or the figure, as the name of the file chooses."""

import math
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

from covey.errors import UsageError
from covey.reports import csv_files, page, runs
from covey.reports.charts import COLOURS
from covey.reports.groups import Comparison, compare, why_apart
from covey.reports.time_to_score import cut_short
from covey.run import out_files

_KINDS = {
    ".html": out_files.REPORT,
    ".htm": out_files.REPORT,
    ".csv": out_files.TABLE,
    ".svg": out_files.SVG_FIGURE,
    ".pdf": out_files.PDF_FIGURE,
}
_TABLES = {"seeds": csv_files.seeds, "curves": csv_files.curves}  # by the word before ".csv"
_FIGURE_ROWS = 24


def write(paths: Sequence[Path], out: Path, score: float | None = None) -> list[str]:
    """Compare the runs at `paths`, with their times to `score`, in the file `out`. Return any warnings."""
    _check(paths, out, score)
    comparisons, suffix = compare(runs.read(paths)), out.suffix.lower()
    warnings = why_apart(comparisons) + [x for one in comparisons for x in one.warnings()]
    if score is not None:
        score = float(score)
        warnings += [x for one in comparisons for x in cut_short(one, score)]
    if _KINDS[suffix] is out_files.REPORT:
        data = page.render(comparisons, score, warnings)
    elif _KINDS[suffix] is out_files.TABLE:
        data = _TABLES.get(out.stem.lower().rpartition(".")[2], csv_files.groups)(comparisons, score)
    else:
        warnings += _left_out_of_figure(comparisons)
        from covey.reports import figure  # importing matplotlib takes a second

        data = figure.draw(comparisons, score, suffix.removeprefix("."))
    out_files.deliver(out, data)
    return warnings


def _check(paths: Sequence[Path], out: Path, score: object) -> None:
    if not paths:
        raise UsageError("A report needs at least one run. Name a run's folder, or a sweep's.")
    is_number = isinstance(score, Real) and not isinstance(score, bool) and math.isfinite(score)
    if score is not None and not is_number:
        raise UsageError(f"The score must be a finite number, such as 475, not {score!r}.")
    out_files.check_outside(out)
    if out.suffix.lower() not in _KINDS:
        raise UsageError(
            f"Cannot tell what to write as {out}. End --out with .html for the page, .csv for the table, "
            "or .svg or .pdf for the figure."
        )
    out_files.check_target(out, _KINDS[out.suffix.lower()])


def _left_out_of_figure(comparisons: Sequence[Comparison]) -> list[str]:
    """Return a warning for each ranking with more groups than colours. Too many rankings are refused."""
    if len(comparisons) > _FIGURE_ROWS:
        raise UsageError(
            f"These runs have {len(comparisons)} tasks or rewards, and a figure holds {_FIGURE_ROWS}. "
            "Name fewer runs, or write the page."
        )
    return [
        f"The figure shows the {len(COLOURS)} leading settings of {len(one.groups)} on {one.title}. "
        "To show others, name only their runs."
        for one in comparisons
        if len(one.groups) > len(COLOURS)
    ]
