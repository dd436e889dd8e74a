"""The `exact` reward: whether a reply is the answer in a table's cell."""

import re
from collections.abc import Container, Iterable
from datetime import timedelta
from decimal import Decimal

from covey.llm.tasks import golds

_PART = r"(?:0|[1-9]\d?)"
_VERSION = re.compile(rf"{_PART}(?:\.{_PART})+")
_SURE_VERSION = re.compile(rf"[1-9]\d?\.10|{_PART}(?:\.{_PART}){{2,}}")
_PADDED_AMOUNT = re.compile(r"\d+\.(?:0\d|[5-9]0)|0\.\d0")  # no version is written so
_DECIMAL_COMMA = re.compile(r"-?(?:\d+|\d{1,3}(?:\.\d{3})+),(?:\d\d?|\d{4,})")
_DECIMAL_POINT = re.compile(r"-?[\d,]*\.(?:\d\d?|\d{4,})")
_THREE_PLACES = re.compile(r"-?\d{1,3}[.,]\d{3}")


def answer_text(answer: object) -> str:
    """An answer cell as a reply would spell it. Empty if it holds no single answer."""
    if isinstance(answer, float | Decimal):
        value = Decimal(str(answer))
        return format(value, "f") if value.is_finite() else ""
    if isinstance(answer, timedelta) and answer.days > 0:  # in hours, as a spreadsheet shows it
        hours, rest = str(answer - timedelta(answer.days)).split(":", 1)
        return f"{24 * answer.days + int(hours)}:{rest}"
    return "" if answer is None or isinstance(answer, list | dict) else str(answer).strip()


def identifiers(column: Iterable[object]) -> frozenset[str]:
    """The cells that look like numbers, but that their column shows must be matched as they are written.

    1.10 is not 1.1 among versions, and 1,234 may not be 1234 among numbers with decimal commas.
    """
    cells = {cell.strip() for cell in column if isinstance(cell, str)}

    def has(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, cells))

    found: set[str] = set()
    if has(_SURE_VERSION) and not has(_PADDED_AMOUNT):
        found.update(filter(_VERSION.fullmatch, cells))
    if has(_DECIMAL_COMMA) and not has(_DECIMAL_POINT):
        found.update(filter(_THREE_PLACES.fullmatch, cells))
    return frozenset(found)


def matches(answer: object, reply: str, as_written: Container[str] | None = None) -> bool:
    """`as_written` is the `identifiers` of the answer's column. Without it, the cell is judged alone."""
    text = answer_text(answer)
    if isinstance(answer, str) and text in (identifiers([answer]) if as_written is None else as_written):
        return golds.same_words(text, reply)
    return golds.equal(text, reply, mathematics=False)
