"""Rows from CSV and TSV files."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from covey.errors import UsageError, printable
from covey.llm.tasks.data_files import columns, limits, text
from covey.llm.tasks.protocol import Problem

_SPACES = " \t\xa0"
# A number such as 1,000 in a sentence.
_AMOUNT = re.compile(r"(?<![\d,])\d{1,3}(?:,\d{3})+(?:\.\d+)?+(?=[.?!]| \w)")
_PEEK = 2**20  # characters of each line that the search for the header looks at


def rows(path: Path, separators: str, names: Collection[str]) -> Iterator[Problem]:
    name = path.name
    size = text.measure(path)
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))
    above, separator = _find_header(path, separators, names)
    limits.check_size(name, _count(path, len(above), separator), size)

    records = _records(path, len(above), separator)
    _, header, header_text = next(records, (0, [], ""))
    named = columns.positions([*above, header], names, "line", name)
    width = max(named.values(), default=-1) + 1
    quotes = _StrayQuotes(separator, width, padded=f"{separator} " in header_text)
    overlong, last_may_be_empty = None, False
    for number, cells, raw in records:
        if not "".join(cells).strip(_SPACES):
            continue
        label = f"line {number} of {name}"
        if len(cells) < width or "".join(cells[width:]).strip(_SPACES):
            raise _uneven(label, len(cells), width, separator)
        if len(cells) > len(header):
            overlong = overlong or _uneven(label, len(cells), len(header), separator)
        elif not cells[width - 1]:
            last_may_be_empty = True
        quotes.see(label, cells, raw)
        yield Problem(label, {column: _trimmed(cells[index], raw) for column, index in named.items()})
    if overlong and last_may_be_empty:  # then a separator inside a cell has pushed the other cells along
        raise overlong
    quotes.check()


def _find_header(path: Path, separators: str, names: Collection[str]) -> tuple[list[list[str]], str]:
    """Return the cells of the lines above the header, and the separator."""
    top = [line[:_PEEK] for line in islice(text.lines(path), columns.HEADER_LINES)] or [""]
    if declared := re.match(r'"?sep=([^"\n])', top[0], re.IGNORECASE):  # Excel's way to declare the separator
        top[0], separators = "", declared[1]

    def cells(index: int, separator: str) -> list[str]:
        return next(csv.reader([top[index]], delimiter=separator, skipinitialspace=True), [])

    def score(candidate: tuple[int, str]) -> tuple[int, ...]:
        found = cells(*candidate)
        return *columns.header_score(found, names), -candidate[0], sum(bool(cell.strip()) for cell in found)

    header, separator = max(((index, one) for index in range(len(top)) for one in separators), key=score)

    def is_sentence(index: int) -> bool:
        """Whether a line's separators are those of a title, such as "Sums, second edition"."""
        spaced = f"{separator} "
        return spaced not in top[header] and top[index].count(spaced) == top[index].count(separator) > 0

    return [[top[i]] if is_sentence(i) else cells(i, separator) for i in range(header)], separator


def _count(path: Path, skipped: int, separator: str) -> int:
    """Count the rows below the header, up to one over the limit."""
    reader = csv.reader(islice(text.lines(path), skipped, None), delimiter=separator, skipinitialspace=True)
    try:
        return sum(1 for _ in islice(filter(any, reader), 1, limits.MAX_ROWS + 2))
    except csv.Error:
        return sum(1 for _ in _records(path, skipped, separator))  # this fails too, and names the line


def _records(path: Path, skipped: int, separator: str) -> Iterator[tuple[int, list[str], str]]:
    """Yield each record's first line number, its cells, and its text as it is in the file."""
    taken: list[str] = []
    number = skipped + 1

    def lines() -> Iterator[str]:
        for line in islice(text.lines(path), skipped, None):
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True):
            yield number, cells, "".join(taken)
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.long_row(f"line {number} of {path.name}") from None
        raise UsageError(
            f"In line {number} of {path.name}, a quote is out of place or never closed "
            f"({printable(str(error))}). "
            'Put double quotes around the whole cell, and write each one inside it twice ("").'
        ) from None


def _is_quoted(cell: str, raw: str) -> bool:
    return '"' + cell.replace('"', '""') + '"' in raw


def _trimmed(cell: str, raw: str) -> str:
    """Spaces around a cell are padding, unless they are inside its quotes."""
    trimmed = cell.strip(_SPACES)
    return cell if trimmed != cell and _is_quoted(cell, raw) else trimmed


def _uneven(label: str, cells: int, width: int, separator: str) -> UsageError:
    return UsageError(
        f"In {label}, the row has {cells} cells but the header has {width}. Give each "
        f"column a cell, and put double quotes around a cell that holds {separator!r}."
    )


class _StrayQuotes:
    """Finds rows that two stray quotes have joined, which is valid CSV for one cell of several lines."""

    def __init__(self, separator: str, width: int, padded: bool) -> None:
        self._tabs, self._width = separator == "\t", width
        # In a sentence, a space follows each comma.
        self._between = re.compile(re.escape(separator) + ("" if padded or self._tabs else "(?! )"))
        self._rows = self._spanning = 0
        self._suspect: tuple[str, int] | None = None

    def see(self, label: str, cells: list[str], raw: str) -> None:
        self._rows += 1
        if raw.find("\n", 0, -1) < 0:
            return
        self._spanning += 1
        if self._suspect or self._width < 2 or all(_is_quoted(cell, raw) for cell in cells):
            return
        lines = [self._between.split(line) for line in _AMOUNT.sub("0", raw).split("\n") if line.strip()]
        row_like = sum(len(parts) >= self._width and self._is_row(parts, len(cells)) for parts in lines)
        if row_like == len(lines) > 1:
            self._suspect = label, row_like

    def _is_row(self, parts: list[str], cells: int) -> bool:
        # Code that is indented with tabs fills only one part of each line.
        return len(parts) <= cells and sum(bool(part.strip()) for part in parts) > 1

    def check(self) -> None:
        # Where cells of several lines are usual, some will have a comma in each line by chance.
        usual = not self._tabs and self._spanning > max(2, min(20, self._rows // 4))
        if self._suspect and not usual:
            label, lines = self._suspect
            raise UsageError(
                f"In {label}, a quote joins {lines:,} lines into one row, though each looks like a row "
                "of its own. If the quote is part of the text, put double quotes around its cell and write "
                'it twice (""). If the lines are one row, put double quotes around every cell of that row.'
            )
