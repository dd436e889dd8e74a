"""Reads a number exactly from its many spellings, and decides when one decimal is a rounding of another."""

import math
import re
import unicodedata
from decimal import Context, Decimal
from fractions import Fraction

DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_POWER = r"10 ?(?:\^|\*\*) ?[{(]? ?([+-]?\d{1,4}) ?[})]?"
_TIMES = r" ?(?:[x*\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}]|\\times|\\cdot) ?"
_DECIMAL = re.compile(rf"([+-]?)({DIGITS})(?:[eE]([+-]?\d{{1,4}})|{_TIMES}{_POWER})?", re.ASCII)
_FRACTIONS = [
    re.compile(r"(-?)(?:(\d+) )?(\d+) ?/ ?(\d+)", re.ASCII),
    re.compile(r"(-?) ?(\d+)? ?\\[dt]?frac ?\{(\d+)\} ?\{(\d+)\}", re.ASCII),
    re.compile(r"(-?) ?(\d+)? ?\\[dt]?frac ?(\d)(\d)", re.ASCII),
]

_REPEATING = re.compile(r"(-?)(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d+)\}", re.ASCII)

_UNDER_TWENTY = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: value for value, word in enumerate(_UNDER_TWENTY.split())}
_SMALL |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), start=2)}
_SCALES = {"trillion": 10**12, "billion": 10**9, "million": 10**6, "thousand": 1000, "hundred": 100}
SCALE = rf"(?:{'|'.join(_SCALES)})\b"
WORD = rf"(?:{'|'.join(_SMALL | _SCALES)})\b"
# A number in words that neither counts a noun ("the two numbers") nor stands for one ("this one").
_STATED = re.compile(
    r"(?<!\d )(?<!this )(?<!that )(?<!the )(?<!easy )(?<!by )(?<!no )"
    r"\b(?:(?:minus|negative) (?<!\w minus ))?"
    rf"{WORD}(?:(?:[ -]|(?<=hundred) and |(?<=thousand) and ){WORD}){{0,20}}+"
    r"(?![ -](?!(?:or|and|is|plus|minus|equals|makes|total)\b)[a-z])"
)

_ROUNDED_PLACES = 6  # the fewest decimal places to which a value may be rounded
_ROUNDED_DIGITS = 4  # the fewest significant digits that the rounding must leave
_FLOAT_DIGITS = 15  # a decimal of this many digits was printed from a float, and is not exact
_FLOAT_NOISE = Fraction(5, 10**16)
_WIDE = Context(prec=1000)  # more digits than an answer has characters


def decimal(text: str) -> Fraction | None:
    r"""Return the value of a number in digits, such as -1,250.5, 2.5e-05 or 3 \times 10^{8}."""
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", text):
        text = text.replace(" ", "")
    if not (match := _DECIMAL.fullmatch(text)):
        return None
    return Fraction(f"{match[1]}{match[2].replace(',', '')}e{match[3] or match[4] or 0}")


def number(text: str) -> Fraction | None:
    """Return the value of a decimal, a fraction, a mixed number, "1.5 million" or an integer in words."""
    if (value := decimal(text)) is not None:
        return value
    text = re.sub(r" ?([¼-¾⅐-⅞])", lambda sign: " " + unicodedata.normalize("NFKC", sign[1]), text)
    text = text.replace("\N{FRACTION SLASH}", "/").strip().replace("- ", "-")
    for pattern in _FRACTIONS:
        if (match := pattern.fullmatch(text)) and int(match[4]):
            value = int(match[2] or 0) + Fraction(int(match[3]), int(match[4]))
            return -value if match[1] else value
    if match := _REPEATING.fullmatch(text):
        _, before, places, period = match.groups()
        shifted = int(before + places or 0) + Fraction(int(period), int("9" * len(period)))
        value = shifted * Fraction(1, 10 ** len(places))
        return -value if match[1] else value
    digits, _, scale = text.lower().rpartition(" ")
    if (factor := (_SCALES | {"dozen": 12}).get(scale)) and (value := decimal(digits)) is not None:
        return value * factor
    sign, words = re.subn(r"^(?:minus|negative) ", "", text.lower())[::-1]
    whole = _from_words(re.split(r" and |,? |-", words), 10**15)
    return None if whole is None else Fraction(-whole if sign else whole)


def with_digits(text: str) -> str:
    """Turn the numbers that lower-case prose states in words into digits."""

    def digits(words: re.Match[str]) -> str:
        value = number(words[0])
        return (
            " ".join(str(_SMALL.get(word, word)) for word in words[0].split())
            if value is None
            else str(value)
        )

    return _STATED.sub(digits, text)


def _from_words(words: list[str], below: int) -> int | None:
    """Return the number that the words name, if it is less than `below`."""
    values = [_SMALL.get(word, -1) for word in words]
    if len(words) == 1 and values[0] >= 0:
        return values[0]
    if len(words) == 2 and values[0] >= 20 and 0 < values[1] < 10:
        return sum(values)
    for word, scale in _SCALES.items():
        if scale < below and word in words:
            before, after = words[: words.index(word)], words[words.index(word) + 1 :]
            count = 1 if before == ["a"] else _from_words(before, min(scale, 1000))
            rest = _from_words(after, scale) if after else 0
            return None if count is None or rest is None else count * scale + rest
    return None


def same(first: Fraction, second: Fraction) -> bool:
    """Whether two values are equal, or differ only as 0.1 + 0.2 does from 0.3 in floating point."""
    if first == second:
        return True
    if abs(first - second) > _FLOAT_NOISE * abs(first):
        return False
    printed = [value for value in (first, second) if _FLOAT_DIGITS - 3 < _digits(value) < math.inf]
    return len(printed) == 1 and printed[0].denominator > 1 and _digits(printed[0]) <= 17


def same_or_rounded(first: Fraction, second: Fraction) -> bool:
    """Like `same`, but a value with no short decimal may be rounded, so that 0.333333 equals 1/3."""
    return same(first, second) or _is_rounding(first, second) or _is_rounding(second, first)


def _is_rounding(short: Fraction, full: Fraction) -> bool:
    if not _ROUNDED_DIGITS <= _digits(short) < math.inf or _digits(full) < _FLOAT_DIGITS:
        return False
    if short.denominator == 1 or full.denominator == 1:
        return False
    scale = 10 ** max(_ROUNDED_PLACES, -int(_as_decimal(short).as_tuple().exponent))
    return short * scale in (round(full * scale), math.trunc(full * scale))


def _digits(value: Fraction) -> float:
    """Count a value's significant digits, which are infinite if its decimal does not end."""
    written = _as_decimal(value)
    return len(written.as_tuple().digits) if written == value else math.inf


def _as_decimal(value: Fraction) -> Decimal:
    return _WIDE.divide(value.numerator, value.denominator).normalize(_WIDE)
