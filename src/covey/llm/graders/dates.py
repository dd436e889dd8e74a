"""Reads dates and times of day, without guessing whether 01/02/2024 is in January or February."""

import re
from contextlib import suppress
from datetime import date
from fractions import Fraction
from typing import NamedTuple

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: n for n, name in enumerate(_MONTH_NAMES.split(), start=1) for end in (3, 4, None)}
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<month>[a-z]{3,9})\.?", r"(?P<year>\d{4})"
_WEEKDAY = r"(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day,? )?"
_DATES = [
    re.compile(pattern, re.ASCII)
    for pattern in [
        rf"{_YEAR}([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        rf"{_WEEKDAY}{_MONTH} {_DAY}(?:,? {_YEAR})?",
        rf"{_WEEKDAY}(?:the )?{_DAY}(?: of |[ -]){_MONTH}(?:,?[ -]{_YEAR})?",
    ]
]
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})", re.ASCII)
_CLOCK = re.compile(
    r"(?:^|(?<=\d)t|,? (?:at )?)(?P<hour>\d{1,3})(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?)?"
    r"(?: ?(?P<half>[ap])\.? ?m\.?)?(?: ?(?P<zone>z|utc|(?<=:\d\d:\d\d)[+-]\d\d:\d\d))?$",
    re.ASCII,
)


class Moment(NamedTuple):
    day: tuple[int | str, ...]  # the year, the month and the day; empty for a time alone
    seconds: Fraction  # since midnight
    zone: str


def read(text: str) -> Moment | None:
    """Read a date, a time or both. A date alone means its midnight, which is how spreadsheets store it."""
    text, seconds, zone = text.lower(), Fraction(0), ""
    if (clock := _CLOCK.search(text)) and (clock["minute"] or clock["half"]):
        hour = int(clock["hour"])
        if clock["half"]:
            if not 1 <= hour <= 12:
                return None
            hour = hour % 12 + (12 if clock["half"] == "p" else 0)
        seconds = 3600 * hour + 60 * int(clock["minute"] or 0) + Fraction(clock["second"] or 0)
        zone = "+00:00" if clock["zone"] in ("z", "utc") else clock["zone"] or ""
        text = text[: clock.start()]
        if not text:
            return Moment((), seconds, zone)
    day = _day(text)
    return Moment(day, seconds, zone) if day else None


def _day(text: str) -> tuple[int | str, ...] | None:
    if match := _YEAR_LAST.fullmatch(text):
        first, second, year = int(match[1]), int(match[3]), int(match[4])
        if first != second and max(first, second) <= 12:
            # Only the same numbers in the same order are surely the same date. Dots imply another order.
            return ("either order", match[2] == ".", first, second, year)
        return _real(year, min(first, second), max(first, second))
    for pattern in _DATES:
        if match := pattern.fullmatch(text):
            month = int(match["month"]) if match["month"].isdigit() else _MONTHS.get(match["month"], 0)
            return _real(int(match["year"] or 0), month, int(match["day"]))
    return None


def _real(year: int, month: int, day: int) -> tuple[int, int, int] | None:
    with suppress(ValueError):
        date(year or 2000, month, day)  # with no year, 29 February is a date
        return year, month, day
    return None
