"""The median and the interquartile mean (IQM) of seeds, with 95% percentile bootstrap intervals.

Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical precipice".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from covey.reports.intervals import ALPHA

# With three seeds, a "95%" interval holds the true value in only three cases of four.
ENOUGH_SEEDS = 5
RESAMPLES = 50_000


class Aggregate(NamedTuple):
    """Each field has the shape of one seed's values. With too few seeds, `low` and `high` are NaN."""

    value: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]

    def spelt(self, spell: Callable[[float], str]) -> str:
        value, low, high = map(float, self)
        return spell(value) + (f" [{spell(low)} to {spell(high)}]" if np.isfinite(low) else "")


def median(seeds: ArrayLike) -> Aggregate:
    values = np.asarray(seeds, float)
    return _trimmed_mean(values, (len(values) - 1) // 2, RESAMPLES)


def interquartile_mean(seeds: ArrayLike, resamples: int = RESAMPLES) -> Aggregate:
    values = np.asarray(seeds, float)
    return _trimmed_mean(values, len(values) // 4, resamples)


def _trimmed_mean(values: NDArray[np.float64], cut: int, resamples: int) -> Aggregate:
    """Average over the first axis, without the `cut` lowest and the `cut` highest values.

    Ranks are resampled, not seeds. So one sort serves every point of a curve, which `scipy.stats.bootstrap`
    would sort for each resample, and the interval does not depend on the order of the seeds.
    """
    ordered, count = np.sort(values, axis=0), len(values)
    kept = slice(cut, count - cut)
    value = ordered[kept].mean(axis=0)
    if count < ENOUGH_SEEDS:
        return Aggregate(value, *np.full((2, *value.shape), np.nan))
    ranks = np.sort(np.random.default_rng(0).integers(count, size=(resamples, count), dtype=np.int32))
    means = sum(ordered[column] for column in ranks.T[kept]) / (count - 2 * cut)
    # Interpolating would give NaN beside an infinite time to a score.
    return Aggregate(value, *np.quantile(means, [ALPHA / 2, 1 - ALPHA / 2], axis=0, method="nearest"))
