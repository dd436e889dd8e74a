"""Constraints on a function's search: a user's function whose numbers must all be at most 0.

A feasible point beats any other, and the others rank by their violations (Deb 2000). So the objective is
never needed at an infeasible point, and there is no penalty whose weight would have to suit its scale.
"""

from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from covey.errors import UsageError
from covey.evolution.bounds import Floats
from covey.evolution.values import numbers
from covey.fitness import centered_ranks, failures_last

_FORM = "It must be one function g, where g(x) returns numbers that must be at most 0."


class Constraints:
    def __init__(self, g: Callable[[Any], Any], shape: tuple[int, ...]) -> None:
        if not callable(g):
            raise UsageError(f"constraints is {g!r:.80}. {_FORM} For several, use lambda x: [g1(x), g2(x)].")
        self._g, self._shape = g, shape

    def violations(self, points: Floats) -> Floats:
        """Return how far each point is past each constraint, [points, constraints]. NaN becomes infinity."""
        rows = [self._at(point) for point in points.reshape(-1, *self._shape).copy()]
        # One NaN may stand for all the numbers of a point where the function failed.
        counts = {len(row) for row in rows if not np.isnan(row).any()} or {1}
        if len(counts) > 1:
            raise UsageError(
                f"constraints returned {min(counts)} numbers for one point and {max(counts)} for another. "
                "It must always return as many."
            )
        failed = np.full(counts.pop(), np.inf)
        return np.maximum([failed if np.isnan(row).any() else row for row in rows], 0)

    def allow(self, point: Floats) -> bool:
        return bool(are_met(self.violations(point[None]))[0])

    def _at(self, point: Floats) -> Floats:
        value = self._g(point)
        row = numbers(value, "constraints returned").ravel()
        # True would read as 1, which is a violation: the opposite of what `x[0] < 1` means.
        parts = value if isinstance(value, list | tuple) else [value]
        if any(np.asarray(part).dtype == bool for part in parts):
            raise UsageError(f"constraints returned {value!r:.80}. {_FORM} For a <= b, return a - b.")
        return row

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (cloudpickle.dumps(self._g), self._shape)  # pickle alone refuses a lambda


def _unpickled(g: bytes, shape: tuple[int, ...]) -> Constraints:
    return Constraints(cloudpickle.loads(g), shape)


def are_met(violations: Floats) -> NDArray[np.bool_]:
    return np.asarray(~violations.any(axis=1))


def total_violation(violations: Floats) -> Floats:
    return np.asarray(violations.sum(axis=1))


def feasible_first(values: Floats, violations: Floats) -> Floats:
    """Give the infeasible points a fitness below the finite `values`, which are those of feasible points.

    Each constraint ranks the points by itself, so that the constraints may be in any units.
    """
    infeasible = ~are_met(violations) & np.isfinite(violations).all(axis=1)
    if not infeasible.any():
        return values
    finite = values[np.isfinite(values)]
    worst = finite.min() if len(finite) else 0.0
    gap = worst - failures_last(values).min()
    ranks = sum(0.5 - centered_ranks(-column) for column in violations.T)
    return np.where(infeasible, worst - gap * (1 + ranks), values)
