"""How large a data file may be. Each reader measures its file before it keeps any row."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from covey.errors import UsageError, printable
from covey.llm.tasks.data_files.columns import folded
from covey.llm.tasks.protocol import Problem
from covey.recipe.limits import MAX_ROWS as MAX_ROWS
from covey.system import memory

MAX_BYTES = 2 * 2**30  # rows are held in memory
MAX_ROW_CHARACTERS = 64_000_000  # a row of a coding task may hold many megabytes of tests
MAX_CELL_CHARACTERS = 2_000_000  # in a prompt or an answer; about half a million tokens
MAX_DEPTH = 100
_ROW_BYTES = 350  # what Python needs for a row's dict and label, apart from the text of its cells


def check_size(name: str, rows: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS or size > MAX_BYTES:
        limit = f"{MAX_ROWS:,} rows" if rows > MAX_ROWS else f"{MAX_BYTES / 2**30:g} GiB, unpacked"
        raise UsageError(f"{name} is over the limit of {limit}. Save a sample of it, and use that.")
    # Under a cgroup's limit, the kernel would kill the process with no message.
    if rows and rows * _ROW_BYTES + size > memory.total():
        raise MemoryError


def long_row(label: str) -> UsageError:
    return UsageError(
        f"In {label}, the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Look for a quote that is never closed, or else shorten or delete the row."
    )


def bounded(rows: Iterable[Problem], name: str, names: Collection[str]) -> Iterator[Problem]:
    """Yield `rows`, and refuse the first that is too large. The cell limit applies only to `names`."""
    limited, total = set(map(folded, names)), 0
    for count, row in enumerate(rows, 1):
        before = total
        for column, cell in row.data.items():
            size = len(cell) if isinstance(cell, str) else _characters(cell, row.label, 1)
            if size > MAX_CELL_CHARACTERS and folded(column) in limited:
                raise UsageError(
                    f'In {row.label}, "{printable(column)}" has {size:,} characters, over the limit of '
                    f"{MAX_CELL_CHARACTERS:,}. Shorten it, or delete the row."
                )
            total += size
        if total - before > MAX_ROW_CHARACTERS:
            raise long_row(row.label)
        # Only the rows show how large a workbook is, because it stores a repeated text once.
        if total > MAX_BYTES or count > MAX_ROWS or count % 10_000 == 0:
            check_size(name, count, total)
        yield row


def _characters(cell: Any, label: str, depth: int) -> int:
    if isinstance(cell, str | bytes):
        return len(cell)
    if not isinstance(cell, list | dict):
        return 1
    if depth > MAX_DEPTH:
        raise UsageError(f"In {label}, lists and objects are nested over the limit of {MAX_DEPTH} deep.")
    parts = cell.values() if isinstance(cell, dict) else cell
    return sum(_characters(part, label, depth + 1) for part in parts)
