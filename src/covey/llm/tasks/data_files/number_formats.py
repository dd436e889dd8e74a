"""Formats a spreadsheet's number or date as the sheet shows it. openpyxl gives only the format's code."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|General|AM/PM|A/P|E[-+]|y+|m+|d+|h+|s+(?:\.0+)?|.', re.IGNORECASE | re.DOTALL
)
# Excel shows these in the order of the reader's country, which the file does not record.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DIGITS = ("0", "#", "?")
_DAY_ZERO = datetime.datetime(1899, 12, 30)
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)

Moment = datetime.date | datetime.time | datetime.timedelta


def displayed(value: bool | int | float | Moment, code: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    sections: list[list[str]] = [[]]  # for positive numbers, negative ones, zero and text
    for token in _TOKEN.findall(_LOCAL_DATES.get(code, code)):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if not isinstance(value, int | float):
        return _moment(value, sections[0]).strip()
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    negative = number < 0 and len(sections) > 1
    tokens = sections[1 if negative else 0]
    # A format with conditions, or one that shows no digit, would hide the number itself.
    if re.search(r"\[[<>=]", code) or not any(token in _DIGITS or _is_general(token) for token in tokens):
        return _general(number)
    text = _number(abs(number), tokens).strip()
    marked = negative and re.search(r"[-(\u2212]", text)  # a colour alone does not survive as text
    return f"-{text}" if number < 0 and not marked and re.search("[1-9]", text) else text


def _is_general(token: str) -> bool:
    return token.lower() == "general"


def _general(number: Decimal) -> str:
    number = number.normalize(_ROUNDING)
    return format(number, "f" if -10 < number.adjusted() < 21 else "E")


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and a locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # a colour, or padding
        return ""
    return token[1:-1] if token[0] == '"' else token.removeprefix("\\")


def _number(number: Decimal, tokens: list[str]) -> str:
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(_general(number) if _is_general(token) else _literal(token) for token in tokens)
    start, end = places[0], places[-1] + 1
    if tokens[start - 1 : start] == ["."]:
        start -= 1
    while end < len(tokens) and (tokens[end] in (",", "/") or tokens[end].isdigit()):
        end += 1
    pattern = "".join(map(_literal, tokens[start:end]))
    thousands = len(pattern) - len(pattern := pattern.rstrip(","))  # each closing comma divides by 1,000
    number = number.scaleb(2 * tokens.count("%") - 3 * thousands)
    if "/" in tokens[start : end - 1]:
        body = _fraction(Fraction(number), pattern)
    elif parts := re.fullmatch(r"(.*)E([-+])(.*)", pattern, re.IGNORECASE):
        body = _scientific(number, *parts.groups())
    else:
        body = _fixed(number, pattern)
    return "".join([*map(_literal, tokens[:start]), body, *map(_literal, tokens[end:])])


def _fixed(number: Decimal, pattern: str) -> str:
    before, _, after = pattern.partition(".")
    places = sum(map(after.count, _DIGITS))
    rounded = number.quantize(Decimal(1).scaleb(-places), context=_ROUNDING)
    whole, _, decimals = format(rounded, "f").partition(".")
    decimals = decimals.rstrip("0").ljust(after.count("0"), "0")
    whole = whole.lstrip("0").zfill(before.count("0")) or ("" if decimals else "0")
    if "," in before:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    else:  # text between the digits, as in 000-0000, keeps its distance from the right
        digits, shown = list(whole), ""
        for mark in reversed(before):
            shown = (mark if mark not in _DIGITS else digits.pop() if digits else "") + shown
        whole = "".join(digits) + shown
    return f"{whole}.{decimals}" if decimals else whole


def _scientific(number: Decimal, mantissa: str, sign: str, exponent: str) -> str:
    step = max(1, len(mantissa.partition(".")[0]))  # ##0.0E+0 keeps to multiples of three
    power = number.adjusted() // step * step if number else 0
    if Decimal(_fixed(number.scaleb(-power), mantissa)) >= 10**step:
        power += step
    shown_sign = "-" if power < 0 else sign.strip("-")
    return f"{_fixed(number.scaleb(-power), mantissa)}E{shown_sign}{abs(power):0{len(exponent)}}"


def _fraction(number: Fraction, pattern: str) -> str:
    above, _, below = pattern.partition("/")
    whole = int(number) if " " in above else 0
    if below.isdigit() and int(below):
        numerator, denominator = round((number - whole) * int(below)), int(below)
    else:
        numerator, denominator = (number - whole).limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    if numerator % denominator == 0:
        return str(whole + numerator // denominator)
    return f"{whole or ''} {numerator}/{denominator}".strip()


def _moment(value: Moment, tokens: list[str]) -> str:
    if isinstance(value, datetime.timedelta):
        moment = _DAY_ZERO + abs(value)
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(_DAY_ZERO, value)
    else:
        moment = datetime.datetime.fromisoformat(value.isoformat())
    codes = [token.lower() for token in tokens]
    fields = [index for index, code in enumerate(codes) if re.fullmatch(r"\[?([ymdhs])\1*(\.0+)?\]?", code)]
    if not fields:
        return str(value)
    if not any(codes[index].endswith("0") for index in fields):
        moment += datetime.timedelta(milliseconds=500)
    twelve_hours = "am/pm" in codes or "a/p" in codes
    shown = [f"{moment:%p}"[: len(t) // 2] if t.lower() in ("am/pm", "a/p") else _literal(t) for t in tokens]
    letters = ["", *(codes[index].lstrip("[")[0] for index in fields), ""]
    for place, index in enumerate(fields, 1):
        # An m means minutes after hours or before seconds, and otherwise the month.
        is_minutes = letters[place - 1] == "h" or letters[place + 1] == "s"
        shown[index] = _field(moment, codes[index], is_minutes, twelve_hours)
    is_negative = isinstance(value, datetime.timedelta) and value.days < 0
    return ("-" if is_negative else "") + "".join(shown)


def _field(moment: datetime.datetime, code: str, is_minutes: bool, twelve_hours: bool) -> str:
    if code[0] == "[":  # elapsed time
        seconds = {"h": 3600, "m": 60}.get(code[1], 1)
        return f"{int((moment - _DAY_ZERO).total_seconds()) // seconds:0{len(code) - 2}}"
    code, point, decimals = code.partition(".")
    if code[0] == "y":
        return f"{moment:%Y}" if len(code) > 2 else f"{moment:%y}"
    if len(code) > 2 and code[0] in "md":
        name = f"{moment:%B}" if code[0] == "m" else f"{moment:%A}"
        return name[:3] if len(code) == 3 else name
    number = {
        "m": moment.minute if is_minutes else moment.month,
        "d": moment.day,
        "h": (moment.hour % 12 or 12) if twelve_hours else moment.hour,
        "s": moment.second,
    }[code[0]]
    return f"{number:0{len(code)}}{point}{f'{moment:%f}'[: len(decimals)]}"
