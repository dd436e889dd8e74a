"""Finds an expression that solves a Countdown puzzle."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

_SUM, _PRODUCT, _NUMBER = range(3)  # how tightly an expression binds


class _Expression(NamedTuple):
    value: int
    text: str
    precedence: int

    def operand(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def solve(numbers: Sequence[int], target: int, largest: int) -> str:
    """Use each number once. As when a puzzle is drawn, every result is a whole number from 1 to `largest`."""

    def expressions(used: tuple[int, ...]) -> Iterator[_Expression]:
        if len(used) == 1:
            yield _Expression(used[0], str(used[0]), _NUMBER)
        for size in range(1, len(used) // 2 + 1):
            for places in combinations(range(len(used)), size):
                left = tuple(used[place] for place in places)
                right = tuple(number for place, number in enumerate(used) if place not in places)
                for pair in product(distinct(left), distinct(right)):
                    yield from (one for one in _combined(*sorted(pair)) if 1 <= one.value <= largest)

    @cache
    def distinct(used: tuple[int, ...]) -> list[_Expression]:
        """Return one expression for each value that the numbers can make."""
        return list({one.value: one for one in expressions(used)}.values())

    return next(one.text for one in expressions(tuple(numbers)) if one.value == target)


def _combined(small: _Expression, large: _Expression) -> Iterator[_Expression]:
    yield _Expression(large.value + small.value, f"{large.text} + {small.text}", _SUM)
    yield _Expression(large.value - small.value, f"{large.text} - {small.operand(_PRODUCT)}", _SUM)
    factor = large.operand(_PRODUCT)
    yield _Expression(large.value * small.value, f"{factor} * {small.operand(_PRODUCT)}", _PRODUCT)
    if not large.value % small.value:
        yield _Expression(large.value // small.value, f"{factor} / {small.operand(_NUMBER)}", _PRODUCT)
