"""Rows from an Excel workbook, read by openpyxl. Each cell is the text that the sheet shows."""

import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl

from covey.errors import UsageError, printable
from covey.llm.tasks.data_files import columns
from covey.llm.tasks.data_files.number_formats import displayed
from covey.llm.tasks.protocol import Problem

MAX_SHEET_ROWS = 2**20  # Excel's own limit
MAX_XML_BYTES = 512 * 2**20
_MAX_PIECE_BYTES = 16 * 2**20  # of XML that openpyxl parses at once: a row, a text, or the styles
_STREAMED = re.compile(r"worksheets/[^/]+$|sharedStrings", re.IGNORECASE)
_PARSED_WHOLE = re.compile(r"styles|workbook|theme|chartsheets|Content_Types|docProps|\.rels$", re.IGNORECASE)
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


class _Formulas(NamedTuple):
    present: bool
    stale: bool  # the program that wrote the file did not compute them, and may have stored 0 for each


def rows(path: Path, split: str, names: Collection[str]) -> Iterator[Problem]:
    # openpyxl's warnings only say what saving the workbook would lose.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        with ExitStack() as stack:

            def load(values: bool) -> Any:
                book = openpyxl.load_workbook(path, read_only=True, data_only=values, keep_links=False)
                return stack.enter_context(closing(book))

            formulas = _measure(path)
            sheet, top = _choose(load(values=True), path.name, split, names)
            # openpyxl gives either a cell's formula or its stored value, so telling them apart takes both.
            source = load(values=False)[sheet.title] if formulas.present else None
            yield from _problems(sheet, source, formulas.stale, top, path.name, names)
    except (UsageError, MemoryError, PermissionError):
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no narrower class
        raise UsageError(
            f"{path.name} is not a whole Excel workbook, or it has a password. Save it again as .xlsx, "
            f"without one. ({printable(str(error)[:200])})"
        ) from None


def _measure(path: Path) -> _Formulas:
    """Refuse a workbook that unpacks to too much, before any of its XML is parsed."""
    present = stale = False
    with zipfile.ZipFile(path) as archive:
        # zipfile never unpacks more of a part than the size that is declared for it.
        streamed = [part for part in archive.infolist() if _STREAMED.search(part.filename)]
        whole = [part for part in archive.infolist() if _PARSED_WHOLE.search(part.filename)]
        if sum(part.file_size for part in streamed) > MAX_XML_BYTES:
            raise _too_large(path.name, f"{MAX_XML_BYTES // 2**20} MiB, unpacked")
        if sum(part.file_size for part in whole) > _MAX_PIECE_BYTES:
            raise _too_large(path.name, f"{_MAX_PIECE_BYTES // 2**20} MiB of styles and settings, unpacked")
        for part in whole:
            stale |= bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read(part)))
        for part in streamed:
            count, unended, tail = 0, 0, b""
            with archive.open(part) as file:
                while chunk := file.read(2**20):
                    count += chunk.count(b"</row>")
                    unended = 0 if re.search(rb"(?:row|si)[ >]", chunk) else unended + len(chunk)
                    if count > MAX_SHEET_ROWS:
                        raise _too_large(path.name, f"{MAX_SHEET_ROWS:,} rows in a sheet")
                    if unended > _MAX_PIECE_BYTES:
                        raise _too_large(path.name, f"{_MAX_PIECE_BYTES // 2**20} MiB in a row, unpacked")
                    present = present or bool(re.search(rb"<(?:\w+:)?f[ >/]", tail + chunk))
                    tail = chunk[-20:]
    return _Formulas(present, stale)


def _too_large(name: str, limit: str) -> UsageError:
    return UsageError(
        f'{name} is over the limit for a workbook of {limit}. Save the sheet as "CSV UTF-8", and use that.'
    )


def _choose(book: Any, name: str, split: str, names: Collection[str]) -> tuple[Any, list[list[str]]]:
    """Return the sheet that holds the columns, and its rows down to the header."""
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"] or book.worksheets
    tops = {}
    for sheet in visible:
        sheet.reset_dimensions()  # some programs record too few rows, and openpyxl would stop there
        top = [list(map(_shown, cells)) for cells in islice(sheet.iter_rows(), columns.HEADER_LINES)] or [[]]
        header = max(top, key=lambda cells: columns.header_score(cells, names))
        tops[sheet] = top[: top.index(header) + 1]
    scores = {sheet: columns.header_score(top[-1], names) for sheet, top in tops.items()}
    best = max(scores.values())
    fitting = [sheet for sheet in visible if scores[sheet] == best]
    if len(fitting) > 1 and best[0]:
        titles = [columns.folded(sheet.title) for sheet in fitting]
        if split not in titles or not set(titles) <= set(_SPLITS):
            listed = printable(", ".join(f'"{sheet.title}"' for sheet in fitting[:10]))
            raise UsageError(
                f"{name} has the columns in several sheets: {listed}. Put the rows in one sheet, hide the "
                'other sheets, or name two sheets "train" and "test".'
            )
        fitting = [fitting[titles.index(split)]]
    if len(book.worksheets) > 1:
        title = printable(fitting[0].title)
        logging.getLogger(__name__).warning(f'Reading sheet "{title}" of {name} for task.{split}.')
    return fitting[0], tops[fitting[0]]


def _problems(
    sheet: Any, source: Any, stale: bool, top: list[list[str]], file: str, names: Collection[str]
) -> Iterator[Problem]:
    """Yield the rows below the header. `source` is the same sheet with its formulas, if it has any."""
    name = file if len(sheet.parent.worksheets) == 1 else f'sheet "{printable(sheet.title)}" of {file}'
    named = columns.positions(top, names, "row", name)
    wanted = set(map(columns.folded, names))
    used = {column: index for column, index in named.items() if columns.folded(column) in wanted}
    first = len(top) + 1
    if source is not None:
        source.reset_dimensions()
    formulas = repeat(()) if source is None else source.iter_rows(min_row=first)
    for number, (cells, written) in enumerate(
        zip(sheet.iter_rows(min_row=first), formulas, strict=False), first
    ):
        if number > MAX_SHEET_ROWS:
            raise _too_large(file, f"{MAX_SHEET_ROWS:,} rows in a sheet")
        label = f"row {number} of {name}"
        row = {column: _shown(cells[index]) if index < len(cells) else "" for column, index in named.items()}
        if not any(map(str.strip, row.values())) and not written and all(c.value is None for c in cells):
            continue
        for column, index in used.items():
            if index < len(cells):
                is_formula = index < len(written) and written[index].data_type == "f"
                _check_cell(cells[index], is_formula, stale, f'In {label}, "{printable(column)}"')
        if any(_shown(cell).strip() for cell in cells):
            yield Problem(label, row)


def _check_cell(cell: Any, is_formula: bool, stale: bool, where: str) -> None:
    if cell.data_type == "e":
        raise UsageError(
            f"{where} is {printable(str(cell.value))}, a spreadsheet's error value. "
            "Correct it, or delete the row."
        )
    # A formula whose result is the empty text has the type "str".
    if is_formula and ((cell.value is None and cell.data_type != "str") or (stale and cell.value == 0)):
        raise UsageError(
            f"{where} is a formula whose result the file does not hold. Open the workbook in a spreadsheet "
            "program, recalculate it and save it, or write the value in place of the formula."
        )


def _shown(cell: Any) -> str:
    if cell.value is None:
        return ""
    if isinstance(cell.value, str):  # Excel writes a control character, such as a carriage return, as _x000D_
        text = re.sub(r"_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), cell.value)
        return text.replace("\r\n", "\n")
    return displayed(cell.value, cell.number_format)
