"""Rows from JSON: one object a line, or one array of objects."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from covey.errors import UsageError
from covey.llm.tasks.data_files import columns, limits, text
from covey.llm.tasks.protocol import Problem

_GAP = re.compile(r"\s*([,\]]?)\s*")


def rows(path: Path) -> Iterator[Problem]:
    with text.opened(path) as file:
        is_array = file.read(text.CHUNK).lstrip().startswith("[")
    size = text.measure(path, by_line=not is_array)
    found = _elements(path, json.JSONDecoder()) if is_array else filter(str.strip, text.lines(path))
    limits.check_size(path.name, sum(1 for _ in islice(found, limits.MAX_ROWS + 1)), size)

    label = f"row 1 of {path.name}"
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: columns.row(pairs, label))
    if is_array:
        for number, value in enumerate(_elements(path, decoder), 2):
            yield _problem(value, label)
            label = f"row {number} of {path.name}"
        return
    for number, line in enumerate(text.lines(path), 1):
        if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
            label = f"line {number} of {path.name}"
            try:
                value = decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(label, getattr(error, "msg", error)) from None
            yield _problem(value, label)


def _elements(path: Path, decoder: json.JSONDecoder) -> Iterator[Any]:
    """Yield the elements of the file's array one at a time, so that the whole text is never in memory."""
    with text.opened(path) as file:
        window = file.read(text.CHUNK)
        start, lines_before, first = window.index("[") + 1, 0, True

        def label(position: int) -> str:
            line = lines_before + window.count("\n", 0, position) + 1
            return f"line {line} of {path.name}"

        while True:
            gap = _GAP.match(window, start)
            assert gap
            if gap[1] == "]":
                rest = window[gap.end() :]
                if rest or any(chunk.strip() for chunk in iter(lambda: file.read(text.CHUNK), "")):
                    raise _invalid(label(gap.end()), "More follows the array")
                return
            try:
                if gap[1] != ("" if first else ","):
                    raise json.JSONDecodeError("Expecting one comma between objects", "", 0)
                value, start = decoder.raw_decode(window, gap.end())
            except (ValueError, RecursionError) as error:
                # The window may end inside this element, so only a failure in a full window is a fault.
                held, position = len(window) - start, getattr(error, "pos", 0) or gap.end()
                reason = getattr(error, "msg", str(error))
                cut_off = position > len(window) - 20 or reason.startswith("Unterminated string")
                if cut_off and held > limits.MAX_ROW_CHARACTERS:
                    raise limits.long_row(label(gap.end())) from None
                if not (cut_off and (more := file.read(max(text.CHUNK, held)))):
                    raise _invalid(label(position), reason) from None
                lines_before += window.count("\n", 0, start)
                window, start = window[start:] + more, 0
            else:
                first = False
                yield value


def _invalid(label: str, reason: object) -> UsageError:
    return UsageError(
        f"In {label}, the JSON is not valid ({reason}). Write one object a line, or one array of objects."
    )


def _problem(value: Any, label: str) -> Problem:
    if not isinstance(value, dict):
        raise UsageError(f'In {label}, the row is not an object such as {{"prompt": ..., "answer": ...}}.')
    return Problem(label, value)
