"""Parses and compares two expressions with math-verify. Only `symbolic`'s child process imports this.

math-verify matches up sets, tuples, intervals, matrices and equations well. But it compares the numbers in
them to a fixed number of decimal places, so that all small ones are equal. Its two functions that compare
single values are therefore replaced.
"""

import re
from dataclasses import replace
from fractions import Fraction
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify

from covey.llm.graders import numerals
from covey.llm.graders.symbolic import FUNCTIONS

Expression = Any  # SymPy has no type annotations

# Only the LaTeX reader is used, since the other one hands the text to eval. `golds` reads the units:
# math-verify would drop them, and with them the t of 2t.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)
_SIGNS = {"\N{MULTIPLICATION SIGN}": r"\times", "·": r"\cdot", "⋅": r"\cdot", "÷": r"\div", "±": r"\pm"}
_SIGNS |= {"π": r"\pi", "∞": r"\infty", "≤": r"\le", "≥": r"\ge", "≠": r"\ne", "\N{UNION}": r"\cup"}
_SIGNS |= {"°": r"^\circ", "\N{GREEK SMALL LETTER MU}": r"\mu", "\N{GREEK CAPITAL LETTER OMEGA}": r"\Omega"}
_RESPELLINGS = [
    (r"\*\*", "^"),
    (r"\^ ?(-\d+)", r"^{\1}"),
    (r"(?:√|(?<!\\)sqrt) ?(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (FUNCTIONS, r"\\\g<0>"),
    (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]\+?(-?\d+)(?![\w.^])", r"(\1\\times10^{\2})"),
    (r"\\varnothing|∅", r"\\emptyset"),
    (r"(?<![\\\w])[A-Z][A-Za-z]*\d[A-Za-z\d]*", r"\\text{\g<0>}"),  # H2O is not HO2
    # A word stays one symbol, or its letters would be multiplied in any order.
    (
        r"(?<![\\A-Za-z])(?<!begin\{)(?<!end\{)(?<!name\{)(?<!text\{)(?!infinity|percent)[A-Za-z]{4,}",
        r"\\text{\g<0>}",
    ),
]


def equal(expected: str, answer: str) -> bool:
    return bool(verify(_parsed(expected), _parsed(answer), timeout_seconds=None))


def _parsed(text: str) -> list[Expression]:
    for sign, command in _SIGNS.items():
        text = text.replace(sign, f"{command} ")
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return list(parse(rf"\boxed{{{text}}}", [_LATEX], "no_fallback", "first_match", parsing_timeout=None))


def _exact(expression: Expression) -> Expression:
    """Evaluate the expression, with each decimal as the fraction that it spells."""
    fractions = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    return grader.safe_sympy_doit(expression.xreplace(fractions))


def _same_value(first: Expression, second: Expression, *_precision: int) -> bool:
    if first.is_Matrix or second.is_Matrix:
        first, second = grader.safe_sympy_doit(first), grader.safe_sympy_doit(second)
        alike = first.is_Matrix and second.is_Matrix and first.shape == second.shape
        return bool(alike) and all(map(_same_value, first, second))
    has_decimal = first.has(sympy.Float) or second.has(sympy.Float)
    first, second = _exact(first), _exact(second)
    if first == second:
        return True
    if not (first.is_number and second.is_number and first.is_finite and second.is_finite):
        return False
    if has_decimal and first.is_real and second.is_real and (first.is_Rational or second.is_Rational):
        return numerals.same_or_rounded(_fraction(first), _fraction(second))
    # Rounding error shrinks as the precision grows, and a true difference of any size does not.
    rough, fine = (abs((first - second).evalf(digits)) for digits in (30, 600))
    return bool(fine <= rough * sympy.Rational(1, 10**300))


def _fraction(value: Expression) -> Fraction:
    return Fraction(int(value.p), int(value.q)) if value.is_Rational else Fraction(str(value.evalf(50)))


_simplifies_to_zero = grader.sympy_symbolic_eq
grader.sympy_numeric_eq = _same_value
grader.sympy_symbolic_eq = lambda first, second: _simplifies_to_zero(_exact(first), _exact(second))
