"""Reads the unit of a quantity, so that "km/h" is "kilometres per hour" and mW is not MW.

Units are never converted: a question that asks for metres is not answered in kilometres.
"""

import re
from collections import Counter

from covey.llm.graders import numerals

Unit = tuple[tuple[str, int], ...]  # each symbol or word, with its power; empty for a bare number

CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_PREFIXES = {"p": "pico", "n": "nano", "μ": "micro", "m": "milli", "c": "centi", "d": "deci"}
_PREFIXES |= {"k": "kilo", "M": "mega", "G": "giga", "T": "tera", "": ""}
# Each entry is a symbol and then its names.
_METRIC = """m:meter:metre g:gram s:second L:liter:litre A:ampere:amp V:volt W:watt J:joule N:newton
    Pa:pascal Hz:hertz Ω:ohm F:farad H:henry C:coulomb K:kelvin T:tesla mol:mole M:molar eV:electronvolt
    Wh:watthour cal:calorie B:byte b:bit bps"""
_OTHER = """s:sec min:minute h:hr:hour day week month year:yr in:inch:inches ft:foot:feet yd:yard mi:mile
    pound:lb oz:ounce gal:gallon km L:l mL:ml:cc μm:um μg:ug μs:us kB:KB dollar:usd euro:eur yen rupee cent:¢
    %:percent:percentage:pct °:degree:deg °C:celsius °F:fahrenheit rad:radian th:st:nd:rd"""


def _takes(symbol: str, prefix: str) -> bool:
    """Whether the prefix is in use with the unit. Otherwise the MM of "10 MM" would be megamolar."""
    if prefix in ("c", "d"):
        return symbol in ("m", "L")
    if prefix in ("M", "G", "T"):
        return symbol not in ("M", "H", "F", "T", "L")
    return prefix in ("k", "") or symbol not in ("B", "b", "bps")


def _tables() -> tuple[dict[str, str], dict[str, str]]:
    symbols: dict[str, str] = {}
    names: dict[str, str] = {}
    for symbol, *words in (entry.split(":") for entry in _METRIC.split()):
        for prefix, prefix_name in _PREFIXES.items():
            if _takes(symbol, prefix):
                symbols[prefix + symbol] = prefix + symbol
                names |= {prefix_name + word: prefix + symbol for word in words}
    for spellings in (entry.split(":") for entry in _OTHER.split()):
        symbols |= dict.fromkeys(spellings, spellings[0])
        names |= {word.lower(): spellings[0] for word in spellings if len(word) > 1}
    return symbols, names


_SYMBOLS, _NAMES = _tables()
_USES = Counter(map(str.lower, _SYMBOLS))
# A symbol may be written in another case only if no other symbol has the same letters.
_NAMES |= {word.lower(): unit for word, unit in _SYMBOLS.items() if _USES[word.lower()] == 1}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3, "squared": 2, "cubed": 3}
_SHORTHAND = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"\bmph\b", "mi/h"),
        (r"\bkm?ph\b", "km/h"),
        (r"\bper cent\b", "%"),
        (r"\ban? (?=(?:second|minute|hour|day|week|month|year)\b)", "per "),
        (r"(?:° ?|\bdeg(?:ree)?s? )([CF])(?:elsius|ahrenheit)?\b", r"°\1"),
        (r"\\cdot|[*·⋅.()]|(?<=[a-z])-(?=[a-z])", " "),
    ]
]
_FACTOR = re.compile(r" *(/|°[A-Za-z]?|[%¢]|[^\W\d_]+(?:'[a-z]+)?)(?: *\^ *\{? *(-?\d) *\}?)? *")
# Words that change the number before them, or take it back.
_NO_UNIT = re.compile(
    rf"{numerals.WORD}|.*illions?|(?:hundred|thousand|third|fourth|fifth|tenth)(?:th)?s|dozen|half|halves|bn|lakhs?|crores?"
    r"|or|nor|not|no|maybe|perhaps|possibly|least|most|wrong|incorrect|.*n't|plus|minus|factorial"
    r"|pi|π|sqrt|sin|cos|tan|log|ln|exp|mod"
)
_MAX_WORDS = 6


def symbol(word: str) -> str | None:
    """Return the symbol of the unit that a word names, if it is a known one."""
    if word in _SYMBOLS:
        return _SYMBOLS[word]
    if len(word) == 1 or (len(word) == 2 and word.islower()):  # more likely variables
        return None
    singular = word.lower().removesuffix("s") if len(word) > 2 else ""
    return _NAMES.get(word.lower()) or (_NAMES.get(singular) if len(singular) > 1 else None)


def differ_by_case(first: str, second: str) -> bool:
    """Whether two words that have the same letters are different units, as mW and MW are."""
    if not (_needs_its_case(first) and _needs_its_case(second)) or "Ms" in (first, second):  # Ms is a title
        return False
    return _SYMBOLS[first] != _SYMBOLS[second]


def _needs_its_case(word: str) -> bool:
    """Whether a word is a prefixed symbol that would be another unit in another case."""
    return len(word) > 1 and word in _SYMBOLS and _USES[word.lower()] > 1


def read(text: str, any_words: bool) -> Unit | None:
    """Read the unit that follows a number, or return None if the text is not a unit.

    With `any_words`, what is counted ("eggs a day") is a unit too.
    """
    for pattern, replacement in _SHORTHAND:
        text = pattern.sub(replacement, text)
    factors = _FACTOR.findall(text)
    if _FACTOR.sub("", text) or len(factors) > _MAX_WORDS:
        return None
    unit: list[tuple[str, int]] = []
    sign = power = 1
    for word, exponent in factors:
        lower = word.lower()
        if lower in ("/", "per"):
            sign = -1
        elif lower in ("squared", "cubed") and unit:
            unit[-1] = (unit[-1][0], unit[-1][1] * _POWERS[lower])
        elif lower in _POWERS:
            power = _POWERS[lower]
        elif (name := symbol(word)) or (any_words and _can_be_counted(lower, first=not unit)):
            unit.append((name or _singular(lower), sign * power * int(exponent or 1)))
            power = 1
        else:
            return None
    return tuple(unit) if unit and power == 1 else None


def agree(gold: Unit, given: Unit) -> bool:
    """Whether the units are the same, but for words that describe the thing, as in "5 metres long"."""
    rest = given[len(gold) :]
    return given[: len(gold)] == gold and all(power == 1 and name not in _SYMBOLS for name, power in rest)


def _can_be_counted(word: str, first: bool) -> bool:
    """One or two letters straight after a number are variables, as in 2 xy."""
    return not _NO_UNIT.fullmatch(word) and (len(word) > 2 or not first or not word.isascii())


def _singular(word: str) -> str:
    return re.sub(r"(?<=[^aeiou])ies$", "y", word).removesuffix("s").removesuffix("e")
