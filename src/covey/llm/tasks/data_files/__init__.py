"""Reads rows from a data file, a folder of them, the Hugging Face hub, or an object of the program's."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.errors import UsageError, printable
from covey.llm.tasks.data_files import columns, delimited, json_rows, leftovers, limits
from covey.llm.tasks.protocol import Problem
from covey.objects import held
from covey.system import memory

_JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (*_JSON, ".csv", ".tsv", ".xlsx", ".xlsm", ".parquet")


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[Problem]  # each holds a dict, which in JSON may lack some of the columns
    files: list[Path]
    padded: bool = True  # whether the source gives every row every column, and every object every key

    def require(self, column: str, advice: str) -> None:
        if column not in self.columns:
            raise UsageError(f'{self.name} has no column "{column}", only {self.offer()}. {advice}')

    def offer(self) -> str:
        return ", ".join(f'"{printable(column[:60])}"' for column in self.columns[:30])


def read(source: str, split: str, names: Collection[str], others: Collection[str] = ()) -> Table:
    """Read the rows that `task.<split> = source` names.

    `names` are the column of prompts and then that of answers. A reward function asks for the `others`.
    A column that differs from one of them only in letter case or spacing takes that name.
    """
    path, wanted = Path(source), [*names, *others]
    is_file = path.is_absolute() and not path.is_dir()
    name, padded = path.name if is_file else source, not source.lower().endswith(_JSON)
    try:
        if is_file:
            files, found = [path], _file(path, split, wanted)
        elif held.label_of(source) == held.ROWS:
            held.require(name := f"task.{split}", source)
            files, found, padded = [], _given(held.get(source), name), not isinstance(held.get(source), list)
        else:
            inside = path.glob("**/[!.]*") if path.is_absolute() else ()
            files = sorted(file for file in inside if _format(file) in _SUFFIXES and file.is_file())
            if files:
                _check_folder(source, split, wanted)
            found = _hub(source, split)
        rows = list(limits.bounded(found, name, names))
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read task.{split}, {source}: {printable(str(reason))}.") from None
    except UnicodeDecodeError:
        raise UsageError(f'{name} is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8").') from None
    except MemoryError:
        raise UsageError(
            f"{name} does not fit in memory: {memory.describe()}. Save a sample of it, and use that."
        ) from None
    spellings = columns.spellings(dict.fromkeys(key for row in rows for key in row.data), wanted)
    if any(old != new for old, new in spellings.items()):
        for index, (label, row) in enumerate(rows):
            rows[index] = Problem(label, columns.row([(spellings[k], v) for k, v in row.items()], label))
    present = list(dict.fromkeys(spellings.values()))
    rows = leftovers.checked(rows, [column for column in dict.fromkeys(wanted) if column in present])
    if not rows:
        raise UsageError(f"{name} has no rows. Add some, or set task.{split} to another file.")
    return Table(name, present, rows, files, padded)


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file(path: Path, split: str, names: Collection[str]) -> Iterable[Problem]:
    limits.check_size(path.name, size=path.stat().st_size)
    if not path.is_file():
        raise UsageError(f"{path} is a pipe or a device, which a run cannot read again. Save it as a file.")
    if (suffix := path.suffix.lower()) == ".parquet":
        from covey.llm.tasks.data_files import arrow

        return arrow.parquet_rows(path)
    if suffix in (".xlsx", ".xlsm"):
        from covey.llm.tasks.data_files import workbook

        return workbook.rows(path, split, names)
    if (suffix := _format(path)) in (".csv", ".tsv"):
        return delimited.rows(path, "\t,;|" if suffix == ".tsv" else ",;\t|", names)
    if suffix in _JSON:
        return json_rows.rows(path)
    raise UsageError(
        f"{path.name} is not a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file. "
        'From a spreadsheet, save it as .xlsx or "CSV UTF-8"; if it is compressed, unpack it.'
    )


def _check_folder(folder: str, split: str, names: Collection[str]) -> None:
    """Read a split's files with Covey's own readers, since `datasets` has no limits and merges bad rows."""
    import datasets

    try:
        files = datasets.load_dataset_builder(folder).config.data_files[split]
    except Exception:  # loading the folder fails in the same way, and explains it
        return
    for file in map(Path, files):
        if _format(file) in _SUFFIXES:
            # `datasets` also reads a JSON object that holds the rows in one of its fields.
            for _ in () if _format(file) == ".json" else _file(file, split, names):
                pass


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
    limits.check_size(source, data.num_rows, data.data.nbytes)
    return _given(data, f"{name}@{split or default_split}")


def _given(data: Any, name: str) -> Iterator[Problem]:
    """Return the rows of a list of dicts, or of a `datasets.Dataset`."""
    limits.check_size(name, len(data))
    if isinstance(data, list):
        return (Problem(f"row {number} of {name}", dict(row)) for number, row in enumerate(data, 1))
    from covey.llm.tasks.data_files import arrow

    return arrow.rows(data.with_format("arrow").iter(arrow.BATCH_ROWS), name)
