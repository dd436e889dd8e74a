"""Column names: matching their spellings, and finding the header among the first lines of a table."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from covey.errors import UsageError, printable

HEADER_LINES = 30  # how far down a header is looked for


def folded(column: str) -> str:
    # Files that were joined keep their byte-order marks.
    return re.sub(r"[\s_-]+", "_", column.lstrip("\ufeff").strip().strip('"').casefold())


def spellings(columns: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Map each of a file's `columns` to the name that it takes."""
    missing = {folded(name): name for name in names if name not in columns}
    return {old: old if old in names else missing.get(folded(old), old.strip()) for old in columns}


def row(cells: Sequence[tuple[str, Any]], where: str) -> dict[str, Any]:
    """Return `cells` as a dict, and refuse a column that appears twice."""
    by_column = dict(cells)
    if len(by_column) < len(cells):
        ((twice, _),) = Counter(column for column, _ in cells).most_common(1)
        raise UsageError(f'In {where}, two columns are called "{printable(twice[:60])}". Rename one.')
    return by_column


def header_score(cells: Sequence[str], names: Collection[str]) -> tuple[int, int]:
    """Score `cells` as a header: by how many of `names` they hold, or else by whether there are several."""
    filled = [folded(cell) for cell in cells if len(cell) < 1000 and cell.strip()]
    known = len(set(map(folded, names)).intersection(filled))
    return known, 0 if known else min(len(filled), 2)


def positions(top: Sequence[Sequence[str]], names: Collection[str], unit: str, name: str) -> dict[str, int]:
    """Return the index of each named column. `top` ends with the header, and `unit` is "line" or "row"."""
    *above, header = top
    label = f"{unit} {len(top)} of {name}"
    named = row([(cell.strip(), index) for index, cell in enumerate(header) if cell.strip()], label)
    wanted = set(map(folded, names))
    used = [index for column, index in named.items() if folded(column) in wanted]
    full = [number for number, cells in enumerate(above, 1) if used and _is_full(cells, used)]
    # Sorting a sheet can move its header down among the rows. A title block ends with an empty line.
    if full and (full[-1] == len(above) or len(full) > 3):
        raise UsageError(
            f"In {unit} {full[0]} of {name}, there seems to be a row above the header, which is {unit} "
            f"{len(top)}. Move the header to the top, and delete whatever is only a title."
        )
    if any(cell.strip() for cells in above for cell in cells):
        logging.getLogger(__name__).warning(f"Taking {label} as its header.")
    return named


def _is_full(cells: Sequence[str], used: list[int]) -> bool:
    """Whether a line above the header fills the columns in use, and is no comment or `Author:` line."""
    filled = len(cells) > max(used) and all(cells[index].strip() for index in used)
    return filled and not (cells[0].startswith("#") or cells[0].endswith(":"))
