"""Means with their 95% intervals, and whether two of them differ."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple, Self

from scipy.special import stdtrit

from covey.run.progress import figure

ALPHA = 0.05


def t_multiplier(count: Any) -> Any:
    """Return the factor from the standard error of a mean of `count` values to half of its interval."""
    return stdtrit(count - 1, 1 - ALPHA / 2)


class Estimate(NamedTuple):
    mean: float
    error: float  # NaN for a single value
    size: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
        return cls(fmean(values), error, len(values))

    @property
    def margin(self) -> float:
        return float(self.error * t_multiplier(self.size))

    def beats(self, other: "Estimate", rivals: int) -> bool:
        """Return whether this mean is significantly higher, by Welch's test.

        The best of many is partly lucky, so the significance level is divided by the number of `rivals`.
        """
        if min(self.size, other.size) < 2:
            return False
        if not (error := math.hypot(self.error, other.error)):
            return self.mean > other.mean
        degrees_of_freedom = 1 / sum((one.error / error) ** 4 / (one.size - 1) for one in (self, other))
        return bool(self.mean - other.mean > error * stdtrit(degrees_of_freedom, 1 - ALPHA / 2 / rivals))

    def __str__(self) -> str:
        return figure(self.mean) + ("" if math.isnan(self.margin) else f" ± {figure(self.margin)}")
