"""Reading rows from a JSONL, CSV or Parquet file, or from a data set on the Hugging Face hub."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from covey.errors import UsageError, printable
from covey.llm.tasks.protocol import Problem

MAX_BYTES = 2 * 2**30  # rows are held in memory
MAX_ROWS = 5_000_000
_HEADER_LINES = 30  # how far down a header is looked for
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SPACES = " \t\xa0"


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[Problem]  # each holds a dict, which in JSON may lack some of the columns
    files: list[Path]

    def require(self, column: str, advice: str) -> None:
        if column not in self.columns:
            raise UsageError(f'{self.name} has no column "{column}", only {self.offer()}. {advice}')

    def offer(self) -> str:
        return ", ".join(f'"{printable(column[:60])}"' for column in self.columns[:30])


def read(source: str, split: str, names: Collection[str]) -> Table:
    """The rows that `task.<split> = source` names.

    A column that differs from one of `names` only in letter case or spacing takes that name.
    """
    path = Path(source)
    try:
        if path.is_absolute() and not path.is_dir():
            name, files, found = path.name, [path], _file(path, names)
        else:
            name, found = source, _hub(source, split)
            inside = path.glob("**/[!.]*") if path.is_absolute() else ()
            files = sorted(file for file in inside if file.suffix in _SUFFIXES and file.is_file())
        rows = list(islice(found, MAX_ROWS + 1))
    except OSError as error:
        raise UsageError(f"Cannot read task.{split}, {source}: {error.strerror or error}.") from None
    _limit(name, rows=len(rows))
    if not rows:
        raise UsageError(f"{name} has no rows. Add some, or set task.{split} to another file.")
    columns = _spellings(dict.fromkeys(key for row in rows for key in row.data), names)
    if any(old != new for old, new in columns.items()):
        rows = [Problem(label, _row(((columns[k], v) for k, v in row.items()), label)) for label, row in rows]
    return Table(name, list(dict.fromkeys(columns.values())), rows, files)


def _folded(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def _spellings(columns: Collection[str], names: Collection[str]) -> dict[str, str]:
    missing = {_folded(name): name for name in names if name not in columns}
    return {old: old if old in names else missing.get(_folded(old), old.strip()) for old in columns}


def _row(cells: Iterable[tuple[str, Any]], where: str) -> dict[str, Any]:
    pairs = list(cells)
    row = dict(pairs)
    if len(row) < len(pairs):
        ((twice, _),) = Counter(column for column, _ in pairs).most_common(1)
        raise UsageError(f'In {where}, two columns are called "{printable(twice[:60])}". Rename one.')
    return row


def _limit(name: str, rows: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS or size > MAX_BYTES:
        raise UsageError(
            f"{name} is over the limit of {MAX_ROWS:,} rows or {MAX_BYTES / 2**30:g} GiB. "
            "Save a sample of it, and use that."
        )


def _numbered(rows: Iterable[Any], name: str) -> Iterator[Problem]:
    return (_object(row, f"row {number} of {name}") for number, row in enumerate(rows, 1))


def _object(row: Any, label: str) -> Problem:
    if not isinstance(row, dict):
        raise UsageError(f'In {label}, the row is not an object such as {{"prompt": ..., "answer": ...}}.')
    return Problem(label, row)


def _file(path: Path, names: Collection[str]) -> Iterator[Problem]:
    _limit(path.name, size=path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise UsageError(
            f"{path.name} is not a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file. "
            'From a spreadsheet, save it as "CSV UTF-8"; if it is compressed, unpack it.'
        )
    if suffix == ".parquet":
        return _parquet(path)
    try:
        text = path.read_text(encoding="utf-8-sig")  # which also turns every line end into \n
    except UnicodeDecodeError:
        raise UsageError(f'{path.name} is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8").') from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"Line {line} of {path.name} has a NUL byte. Save it as UTF-8 text without any.")
    if suffix in (".csv", ".tsv"):
        return _without_total(_delimited(text, path.name, "\t,;|" if suffix == ".tsv" else ",;\t|", names))
    return _json(text, path.name)


def _json(text: str, name: str) -> Iterator[Problem]:
    def parsed(part: str, line: int) -> Any:
        try:
            return decoder.decode(part)
        except (ValueError, RecursionError) as error:
            line += getattr(error, "lineno", 1) - 1
            raise UsageError(
                f"In line {line} of {name}, the JSON is not valid ({getattr(error, 'msg', error)}). "
                "Write one object a line, or one array of objects."
            ) from None

    label = name
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: _row(pairs, label))
    if re.match(r"\s*\[", text):
        yield from _numbered(parsed(text, 1), name)
        return
    for number, line in enumerate(text.split("\n"), 1):  # splitlines() would also cut at U+2028
        if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
            label = f"line {number} of {name}"
            yield _object(parsed(line, number), label)


def _header(lines: list[str], separators: str, names: Collection[str]) -> tuple[int, str]:
    """The line and the separator that give the most of `names`. Failing that, the first line that splits."""
    wanted = {_folded(name) for name in names}

    def merit(candidate: tuple[int, str]) -> tuple[int, int, int, int]:
        index, separator = candidate
        cells = next(csv.reader([lines[index]], delimiter=separator, skipinitialspace=True), [])
        filled = [_folded(cell) for cell in cells if cell.strip()]
        known = len(wanted.intersection(filled))
        return known, 0 if known else min(len(filled), 2), -index, len(filled)

    return max(((index, separator) for index in range(len(lines)) for separator in separators), key=merit)


def _delimited(text: str, name: str, separators: str, names: Collection[str]) -> Iterator[Problem]:
    csv.field_size_limit(2**31 - 1)
    top = text.split("\n", _HEADER_LINES)[:_HEADER_LINES]
    if declared := re.match(r'"?sep=([^"])', top[0], re.IGNORECASE):  # Excel's
        top[0], separators = "", declared[1]
    skipped, separator = _header(top, separators, names)
    if any(line.strip(_SPACES + separator) for line in top[:skipped]):
        logging.getLogger(__name__).warning(f"Taking line {skipped + 1} of {name} as its header.")
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    label = f"line {skipped + 1} of {name}"
    try:
        header = [cell.strip() for cell in next(reader, [])]
        named = _row(((column, index) for index, column in enumerate(header) if column), label)
        width = max(named.values(), default=-1) + 1
        while True:
            label = f"line {skipped + reader.line_num + 1} of {name}"
            if (record := next(reader, None)) is None:
                return
            cells = [cell.strip(_SPACES) for cell in record]
            if not any(cells) or cells == header:  # joined files repeat their header
                continue
            if len(cells) < width or any(cells[width:]):
                raise UsageError(
                    f"In {label}, the row has {len(cells)} cells but the header has {width}. Give each "
                    f"column a cell, and put double quotes around a cell that holds {separator!r}."
                )
            yield Problem(label, {column: cells[index] for column, index in named.items()})
    except csv.Error as error:
        raise UsageError(
            f"In {label}, a quote is out of place or never closed ({printable(str(error))}). "
            'Put double quotes around the whole cell, and write each one inside it twice ("").'
        ) from None


def _without_total(rows: Iterator[Problem]) -> Iterator[Problem]:
    """A spreadsheet's closing row of sums is no problem to train on."""
    if (last := next(rows, None)) is None:
        return
    for row in rows:
        yield last
        last = row
    if re.fullmatch(r"(grand )?totals?:?", next(iter(last.data.values())), re.IGNORECASE):
        logging.getLogger(__name__).warning(f"Leaving out {last.label}, a total. To keep it, move it up.")
    else:
        yield last


def _parquet(path: Path) -> Iterator[Problem]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _limit(path.name, file.metadata.num_rows, sum(group.total_byte_size for group in groups))
            _row(((column, None) for column in file.schema_arrow.names), path.name)
            return _numbered(file.read().to_pylist(), path.name)
    except (pyarrow.ArrowException, ValueError) as error:
        raise UsageError(f"{path.name} is not a whole Parquet file. Save it again. ({error})") from None


def _hub(source: str, default_split: str) -> Iterator[Problem]:
    import datasets

    if Path(source).is_absolute():
        name, config, split = source, "", ""
    else:
        rest, _, split = source.partition("@")
        name, _, config = rest.partition(":")
    try:
        data = datasets.load_dataset(name, config or None, split=split or default_split)
    except Exception as error:  # datasets, the hub's client and pyarrow share no narrower class
        advice = (
            "Check the network, or download the data and give the file's path."
            if isinstance(error, ConnectionError | TimeoutError)
            else "Give a file's path, or a hub name as NAME[:CONFIG][@SPLIT]. "
            "A private or gated one needs `hf auth login`."
        )
        cause = printable(str(error.__cause__ or error)[:500]).rstrip(".")
        raise UsageError(f'Cannot load "{source}" for task.{default_split}: {cause}.\n{advice}') from None
    _limit(source, data.num_rows, data.data.nbytes)
    return _numbered(data.to_list(), f"{name}@{split or default_split}")
