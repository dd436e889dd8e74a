"""Decides what kind of thing a gold answer is, and compares an answer with it as that kind.

The kinds are a date or time, an amount (a number or an expression, with or without a unit) and words.
The `exact` reward takes the same answer in another spelling. With `mathematics`, as for the `math` reward,
an answer may also be in LaTeX, be another expression of the same value, and add or omit a unit.
"""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from covey.llm.graders import dates, numerals, symbolic, units
from covey.llm.graders.spelling import typed, with_carets, without_markup

LONGEST = 500  # characters; a longer answer can only be words

_CURRENCY = re.compile(rf"(-?)([{''.join(units.CURRENCIES)}]) ?(?=[-.\d\\])")
_DEBIT = re.compile(r"^\(([$€£¥₹]?\d{1,3}(?:,?\d{3})*\.\d\d|[$€£¥₹][\d,]+)\)$")  # as accountants write it
_UNIT_START = re.compile(r"(?<=[\d})¼-¾⅐-⅞]) ?(?=[^\W\d_]|[°%¢/])|(?<=[a-zπ]) (?=[^\W\d_]|[°%])")
_NOT_VARIABLES = re.compile(
    rf"\\(?:begin|end|operatorname)\{{\w+\}}|\\[A-Za-z]+|{symbolic.FUNCTIONS}|\b(?:and|or)\b(?=.)|(?<=\d)[eE](?=[+-]?\d)"
)
# A leading zero, a telephone number, or what only looks like zero times a power of ten.
_IDENTIFIER = re.compile(r"0\d+|\+\d[\d ]{6,}|0[eE]\d*[1-9]\d*")
# Digits in groups: a range, a score, a ratio, a version or a serial number, which must not be worked out.
_GROUPS = re.compile(r"[+(]?\d+(?:\.\d+)?\)?(?:(?: ?: ?|-| )\(?\d+(?:\.\d+)?\)?)+|\d+(?:[./]\d+){2,}")
_END = r"[$€£¥₹]?\d[\d,.]*(?: ?(?:%|°[CF]?|[A-Za-z]{2,}))?"
_RANGE = re.compile(rf"({_END}) ?- ?({_END})")  # a gold answer is never a subtraction that is left undone
_CHOICE_OR_GAP = re.compile(r"^\(?([A-Za-z])\)$|(?<=\d) ?([:x]) ?(?=\d)")  # (C), 3 : 4 and 2 x 4
_FEW_VARIABLES = re.compile(r"[A-Za-z]{1,3}(?:/\w)?")
# Degrees and minutes, a year and its era, and a grade or a charge.
_LABEL = re.compile(r"\d+° ?\d+'.*|\d+ [A-Z]{2}|[A-Za-z]+[+-]+")


class Amount(NamedTuple):
    text: str  # the whole answer
    magnitude: str  # without the unit
    value: Fraction | None  # None if the magnitude is an expression
    unit: units.Unit = ()
    may_be_variable: bool = False  # the unit is one letter that could be algebra, as in 2m


class Words(NamedTuple):
    text: str


Reading = dates.Moment | Amount | Words


def equal(gold: str, answer: str, mathematics: bool) -> bool:
    if max(len(gold), len(answer)) > LONGEST:
        return not mathematics and same_words(gold, answer)
    ours, theirs = read(gold, mathematics), read(answer, mathematics)
    if ours == theirs and (mathematics or not isinstance(ours, Words)):
        return True
    if mathematics and not isinstance(ours, dates.Moment) and (ends := _ends(without_markup(gold))):
        return ends == _ends(without_markup(answer))
    if isinstance(ours, Amount) and isinstance(theirs, Amount):
        return _same_mathematically(ours, theirs) if mathematics else _same_exactly(ours, theirs)
    if mathematics:
        return _same_across_kinds(without_markup(gold), without_markup(answer), ours, theirs)
    return same_words(gold, answer)


@lru_cache(maxsize=4096)  # every member is graded on the same golds
def read(text: str, mathematics: bool) -> Reading:
    in_text_font = bool(re.search(r"\\(?:text|mathrm|mbox)", text))
    text = without_markup(text) if mathematics else with_carets(typed(text)).removesuffix(".")
    # Competitions such as the AIME pad their answers to three digits.
    if _IDENTIFIER.fullmatch(text) and not (mathematics and len(text) <= 3):
        return Words(text)
    if moment := dates.read(text):
        return moment
    amount = _amount(text, mathematics, in_text_font)
    if amount.value is None and (not mathematics or _is_words(amount.magnitude)):
        return Words(text)
    return amount


def same_words(gold: str, answer: str) -> bool:
    """Whether two texts differ only in spacing, typography, a final full stop, or case outside units."""
    gold, answer = typed(gold), typed(answer)
    if gold.casefold() not in (answer.casefold(), answer.casefold().removesuffix(".")):
        return False
    ours, theirs = (re.findall(r"[^\W\d_]+", text) for text in (gold, answer))
    return not any(map(units.differ_by_case, ours, theirs))


def _ends(text: str) -> list[Reading]:
    """Return the two ends of a range such as 1990 - 1995 or $10-$20, or nothing if the text is no range."""
    span = _RANGE.fullmatch(text)
    ends = [read(end, True) for end in span.groups()] if span else []
    if not all(isinstance(end, Amount) and end.value is not None for end in ends):
        return []  # algebra, such as 1 - 2xy
    return [end._replace(text="") for end in ends if isinstance(end, Amount)]


def _amount(text: str, mathematics: bool, in_text_font: bool) -> Amount:
    """Split off a currency sign and a unit. What is left may be a number, an expression or words."""
    number = numerals.number if mathematics else numerals.decimal
    money: units.Unit = ()
    rest = text = _DEBIT.sub(r"-\1", text)
    if currency := _CURRENCY.match(text):
        money, rest = ((units.CURRENCIES[currency[2]], 1),), currency[1] + text[currency.end() :]
    elif text[-1:] in units.CURRENCIES and number(text[:-1].strip()) is not None:
        money, rest = ((units.CURRENCIES[text[-1]], 1),), text[:-1].strip()
    if (value := number(rest)) is not None:
        return Amount(text, rest, value, money)
    for gap in list(_UNIT_START.finditer(rest))[-8:]:  # a unit has only a few words
        magnitude, name = rest[: gap.start()], rest[gap.end() :]
        # Letters that touch the number are a unit only if they are a known one: 5km, but not 5abc.
        unit = units.read(name, any_words=mathematics and (bool(gap[0]) or not name[0].isalpha()))
        # 5M and $5m may be five million.
        if unit is None or name in ("M", "B", "b") or (name == "K" and not gap[0]) or (money and name == "m"):
            continue
        value = number(magnitude)
        has_variables = re.search("[A-Za-z]", _NOT_VARIABLES.sub("", magnitude.rpartition("=")[2]))
        if value is None and has_variables and not (in_text_font and gap[0]):
            continue
        one_letter = bool(re.fullmatch(r"[A-Za-z](?:\^.*)?", name))
        may_be_variable = one_letter and not in_text_font and (value is None or not gap[0])
        return Amount(text, magnitude, value, unit if unit[:1] == money else money + unit, may_be_variable)
    return Amount(text, rest, None, money)


def _is_words(text: str) -> bool:
    """Whether reading the text as algebra would be a mistake, which makes "east" equal to "seat"."""
    if _GROUPS.fullmatch(text) or _LABEL.fullmatch(text):
        return True
    bare = _NOT_VARIABLES.sub("§", text)
    if re.search(r"[\\^=+<>*]", text):
        return False
    word, code, other_script = r"[A-Za-z]{3}", r"[A-Za-z]\.? ?\d", r"[^\W\d_A-Za-z\u0370-\u03ff]"
    if re.fullmatch(r"-?[\d.]+ ?[a-z]{1,3}|[xyz]+", text):  # a product of variables
        return False
    only_letters = re.fullmatch(r"(?:[^\W\d_]|[ '.]){2,}|\(?[A-Za-z]\)?", bare)
    return bool(only_letters or re.search(f"{word}|{code}|{other_script}", bare))


def _same_exactly(gold: Amount, given: Amount) -> bool:
    assert gold.value is not None and given.value is not None
    # A spreadsheet keeps a currency sign in the cell's format, and a CSV keeps it in the cell.
    only_money = not (gold.unit and given.unit) and not re.search(r"[^\W\deE]|[%°¢]", gold.text + given.text)
    return numerals.same(gold.value, given.value) and (gold.unit == given.unit or only_money)


def _same_mathematically(gold: Amount, given: Amount) -> bool:
    if gold.unit and given.unit:
        return units.agree(gold.unit, given.unit) and _same_magnitude(gold, given)
    if gold.may_be_variable or (given.may_be_variable and (gold.value is None or given.value is None)):
        return symbolic.equal(gold.text, given.text)
    # What looks like a unit may be the gold answer's variables, as in 0.5 m v^2.
    if gold.value is None and given.unit and symbolic.equal(gold.text, given.text):
        return True
    for percentage, other in ((gold, given), (given, gold)):
        if percentage.unit[:1] == (("%", 1),) and percentage.value is not None:
            share = Amount(
                percentage.text, rf"\frac{{{percentage.magnitude}}}{{100}}", percentage.value / 100
            )
            # 50 may stand for 50%, but 0.5 is a half, and so it does not stand for 0.5%.
            return _same_magnitude(share, other) or (
                abs(percentage.value) >= 1 and _same_magnitude(gold, given)
            )
    return _same_magnitude(gold, given)


def _same_magnitude(gold: Amount, given: Amount) -> bool:
    if gold.value is not None and given.value is not None:
        return numerals.same_or_rounded(gold.value, given.value)
    if gold.magnitude == given.magnitude:
        return True
    # math-verify reads only the last side of "17 = 18".
    stated = [
        value for side in given.magnitude.split("=") if (value := numerals.number(side.strip())) is not None
    ]
    if not all(numerals.same_or_rounded(value, stated[-1]) for value in stated) and "," not in gold.magnitude:
        return False
    # math-verify would also evaluate a time or a date inside a tuple, and it ignores the base of 101_2.
    for pattern in (r"\d+(?::\d\d\b)+|\d+(?:-\d+){2,}", r"(?<=\d)_\{?(\d+)"):
        ours, theirs = (sorted(re.findall(pattern, amount.magnitude)) for amount in (gold, given))
        if ours and theirs and ours != theirs:
            return False
    return symbolic.equal(_latex(gold), _latex(given))


def _latex(amount: Amount) -> str:
    """Return the magnitude in a spelling that math-verify reads correctly."""
    if amount.value is None:
        return amount.magnitude
    if (
        re.fullmatch(r"-?[\d.]+(?:[eE][+-]?\d+)?", amount.magnitude)
        or abs(amount.value.numerator) > 10**LONGEST
    ):
        return amount.magnitude
    return amount.magnitude if amount.value.denominator > 10**LONGEST else str(amount.value)


def _same_across_kinds(gold: str, answer: str, ours: Reading, theirs: Reading) -> bool:
    """Compare as words, with the few cases in which words or a time are also mathematics."""
    if same_words(*(_CHOICE_OR_GAP.sub(r"\1\2", text) for text in (gold, answer))):
        return True
    # A time, a ratio or a word may be given a name, as in t = 3:30.
    if isinstance(ours, Amount) != isinstance(theirs, Amount) and (gold + answer).count("=") == 1:
        return equal(gold.rpartition("=")[2], answer.rpartition("=")[2], mathematics=True)
    if isinstance(ours, Amount):
        if ours.value is not None and (hour := re.fullmatch(r"(\d+)(?::00)? ?[ap]\.?m", answer, re.I)):
            return not ours.unit and ours.value == int(hour[1])  # "At what hour?"
        return _same_terms(answer, gold)
    if isinstance(theirs, Amount) and _FEW_VARIABLES.fullmatch(gold):
        return symbolic.equal(gold, theirs.text)  # such as ab for b \cdot a
    return _same_terms(gold, answer)


def _same_terms(ratio: str, fraction: str) -> bool:
    r"""Whether the first is 3:4 and the second is 3/4 or \frac{3}{4}, with the same two numbers."""
    terms = re.fullmatch(r"(\d+) ?: ?(\d+)", ratio)
    spellings = ("{}/{}", r"\frac{{{}}}{{{}}}", r"\dfrac{{{}}}{{{}}}", r"\frac{}{}")
    return terms is not None and fraction in [spelling.format(*terms.groups()) for spelling in spellings]
