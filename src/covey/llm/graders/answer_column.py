"""Uses a whole column to read answers that are ambiguous alone: 3.10 may be a version, 1,5 a decimal."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from covey.llm.graders.spelling import typed

_PART = r"(?:0|[1-9]\d?)"
_VERSION = re.compile(rf"{_PART}(?:\.{_PART})+")
_ASKS_FOR_VERSION = re.compile(r"\b(?:version|release)s?\b", re.IGNORECASE)
_PADDED_AMOUNT = re.compile(r"\d+\.(?:0\d|[5-9]0)|0\.\d0")  # no version is written like this

_AMOUNT = re.compile(r"[-+($€£¥ ]*(\d[\d., ]*?)[-) ]*(?:[%°$€£¥]|[^\W\d]){0,10}")
_WHOLE = r"(?:\d+|[1-9]\d{0,2}(?:[. ]\d{3})+)"
_WITH_COMMA = re.compile(rf"{_WHOLE}(?:,\d+)?")
_THOUSANDS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_DEBIT = re.compile(r"\((.+)\)|(.*\d)-")  # as accountants write a negative number


@dataclass(frozen=True)
class AnswerColumn:
    versions: frozenset[str] = frozenset()  # the cells that must be matched as they are written
    numbers: Mapping[str, str] = field(default_factory=dict)  # from a cell to its usual spelling
    decimal_commas: bool = False

    @classmethod
    def of(cls, rows: Iterable[tuple[object, object]]) -> Self:
        """Build from each row's prompt and answer. A cell that is stored as a number is never ambiguous."""
        cells, versions = set(), set()
        for prompt, answer in rows:
            if isinstance(answer, str):
                cells.add(cell := answer.strip())
                if _VERSION.fullmatch(cell) and _ASKS_FOR_VERSION.search(str(prompt)):
                    versions.add(cell)
        versions |= _versions(cells)
        amounts = [_AMOUNT.fullmatch(typed(cell)) for cell in cells if cell]
        if not all(amounts):
            return cls(frozenset(versions))
        commas = _has_decimal_commas([amount[1] for amount in amounts if amount])
        numbers = {cell: with_decimal_point(cell) if commas else cell for cell in cells}
        # A column of nothing but (1), (2) and (3) holds the labels of choices.
        if not all(map(_DEBIT.fullmatch, cells)):
            for cell, number in numbers.items():
                if debit := _DEBIT.fullmatch(number):
                    numbers[cell] = f"-{debit[1] or debit[2]}"
        return cls(frozenset(versions), {cell: new for cell, new in numbers.items() if new != cell}, commas)


def with_decimal_point(text: str) -> str:
    """Rewrite 1.234,5 kg as 1234.5 kg. Any text but a single number with a decimal comma is unchanged."""
    amount = _AMOUNT.fullmatch(typed(text))
    if not (amount and _WITH_COMMA.fullmatch(amount[1])):
        return text
    return amount[0].replace(amount[1], re.sub("[. ]", "", amount[1]).replace(",", "."))


def _versions(cells: set[str]) -> set[str]:
    """Return the cells that look like versions, if most cells do and something confirms it."""
    versions = set(filter(_VERSION.fullmatch, cells))
    if 2 * len(versions) <= len(cells) or any(map(_PADDED_AMOUNT.fullmatch, cells)):
        return set()
    parts = [version.split(".") for version in versions]
    majors, minors = ({one[place] for one in parts} for place in (0, 1))
    # 3.10 is a version if it stands beside 2.7, which an amount would pad too, or if all cells begin with 3.
    tenth = "10" in minors and (len(majors) == 1 or any(len(minor) == 1 for minor in minors))
    return versions if tenth or any(len(one) > 2 for one in parts) else set()


def _has_decimal_commas(numbers: list[str]) -> bool:
    """Whether every number allows a decimal comma, and at least half the commas cannot mark thousands."""
    commas = [number for number in numbers if "," in number]
    doubtful = sum(bool(_THOUSANDS_COMMA.fullmatch(number)) for number in commas)
    return bool(commas) and 2 * doubtful <= len(commas) and all(map(_WITH_COMMA.fullmatch, numbers))
