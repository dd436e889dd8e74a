"""Opens a text file, which may be compressed with gzip."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from covey.errors import UsageError
from covey.llm.tasks.data_files import limits

CHUNK = 2**20


def opened(path: Path) -> TextIO:
    """Open the file as UTF-8, with every line ending read as a line feed."""
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def lines(path: Path) -> Iterator[str]:
    with opened(path) as file:
        yield from file


def measure(path: Path, by_line: bool = True) -> int:
    """Count the file's characters. With `by_line`, refuse a line that is longer than a row may be."""
    count, size, unended = 1, 0, 0
    with opened(path) as file:
        while chunk := file.read(CHUNK):
            if "\0" in chunk:
                line = count + chunk.count("\n", 0, chunk.index("\0"))
                raise UsageError(
                    f"Line {line} of {path.name} has a NUL byte. Save it as UTF-8 text without any."
                )
            unended = len(chunk) - chunk.rindex("\n") if "\n" in chunk else unended + len(chunk)
            if by_line and unended > limits.MAX_ROW_CHARACTERS:
                raise limits.long_row(f"line {count} of {path.name}")
            count += chunk.count("\n")
            size += len(chunk)
            limits.check_size(path.name, size=size)
    return size
