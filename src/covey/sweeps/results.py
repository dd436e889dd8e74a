"""What a sweep prints at its end."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from covey.reports import runs, tables
from covey.reports.groups import compare, why_apart
from covey.reports.time_to_score import budgeted
from covey.run.folder import RunFolder


def begun(out: Path, names: Iterable[str]) -> list[Path]:
    return [out / name for name in names if RunFolder(out / name).index_file.exists()]


def results(out: Path, names: Iterable[str], failures: Mapping[str, str]) -> str:
    comparisons = compare(runs.read(begun(out, names)))
    blocks = []
    for comparison in comparisons:
        lines = [comparison.title, *_aligned(tables.ranking(comparison))]
        blocks.append("\n".join(filter(None, [*lines, comparison.verdict(), *comparison.warnings()])))
        if aim := budgeted(comparison):
            times = tables.times_to_score(comparison, aim.score)
            blocks.append("\n".join([f"Time to a reward of {aim.score:g}", *_aligned(times)]))
    blocks += why_apart(comparisons)
    blocks += [f"{name} failed: {cause}" for name, cause in failures.items()]
    return "\n\n".join(blocks)


def _aligned(rows: tables.Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
