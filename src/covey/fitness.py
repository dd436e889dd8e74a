"""From raw fitness to the weights of an update, for any array library. Higher is better; NaN is a failure."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

Fitness = TypeVar("Fitness", bound=Any)  # [members]

_FLOAT32_EPSILON = 2.0**-23
_CROWDED = 2.0**-15  # fitness that spans less of its size than this has under 256 float32 values to take


def is_flat(fitness: Any) -> Any:
    """Whether no member did better than another, beyond rounding. One that failed did worse."""
    xp = fitness.__array_namespace__()
    finite = xp.isfinite(fitness)
    low, high = _range(fitness)
    return ~xp.any(finite) | (xp.all(finite) & (high - low <= _rounding(low, high)))


def refined(fitness: Fitness, sums: Any, residuals: Any, length: Any) -> Fitness:
    """`fitness`, unless float32 sums have blurred it. Then it is each member's exact lead over the worst.

    `sums` are [members, episodes], of up to `length` rewards each, and `residuals` are what they rounded off.
    """
    xp = fitness.__array_namespace__()
    low, high = _range(fitness)
    size = xp.maximum(xp.abs(low), xp.abs(high))
    leads = xp.mean((sums - low) + residuals, axis=1)
    least, most = _range(leads)
    # Each reward was rounded too, and no sum can undo that.
    real = most - least > 2 * _FLOAT32_EPSILON * size / xp.sqrt(xp.maximum(length, 1))
    result: Fitness = xp.where((high - low < _CROWDED * size) & real, leads, fitness)
    return result


def failures_last(fitness: Fitness) -> Fitness:
    """Put failures just below the worst member: last, yet too near to swamp the others' differences."""
    xp = fitness.__array_namespace__()
    low, high = _range(fitness)
    rounding = _rounding(low, high)
    gap = xp.where(high - low > rounding, (high - low) / fitness.shape[0] + rounding, 1 + xp.abs(low))
    filled: Fitness = xp.where(xp.isfinite(fitness), fitness, low - gap)
    return filled


def centered_ranks(fitness: Fitness) -> Fitness:
    """Ranks spread over [-0.5, 0.5]. Ties share their mean rank, and failures come last."""
    xp = fitness.__array_namespace__()
    first, last = _places(fitness)
    ranks: Fitness = xp.astype(first + last, fitness.dtype) / (2 * (fitness.shape[0] - 1)) - 0.5
    return ranks


def by_rank(fitness: Fitness, table: Sequence[float]) -> Fitness:
    """Each member's entry of `table`, which starts with the best one's and is zero beyond its end.

    Ties share the mean of their entries, and failures come last.
    """
    xp = fitness.__array_namespace__()
    first, last = _places(fitness)
    entries = xp.asarray([0.0] * (fitness.shape[0] - len(table)) + [*reversed(table)], dtype=fitness.dtype)
    sums = xp.cumulative_sum(entries, include_initial=True)
    shared = (sums[last + 1] - sums[first]) / xp.astype(last + 1 - first, fitness.dtype)
    weights: Fitness = xp.where(first == last, entries[first], shared)
    return weights


def agreement(rewards: Any) -> float | None:
    """The rank correlation of [members, episodes] rewards between two halves of the episodes.

    It is the mean over a few ways to halve them, and None if no way gives two rankings.
    """
    xp, count = rewards.__array_namespace__(), rewards.shape[1]
    order = xp.arange(count)
    halves = [(order + turn) % count < count // 2 for turn in range(min(count // 2, 4))]
    correlations = []
    for half in halves + [order % 2 == 0] * (count > 2):
        one, other = (centered_ranks(xp.sum(rewards[:, side], axis=1)) for side in (half, ~half))
        if scale := float(xp.sqrt((one @ one) * (other @ other))):
            correlations.append(float(one @ other) / scale)
    return sum(correlations) / len(correlations) if correlations else None


def log_weights(top: float) -> list[float]:
    """Weights in proportion to ln(top) - ln(rank), for the ranks 1, 2, ... below `top`. They sum to 1."""
    weights = [math.log(top / rank) for rank in range(1, math.ceil(top))]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _places(fitness: Any) -> tuple[Any, Any]:
    """The first and last place, counted from the worst, of the members that tie with each one."""
    xp = fitness.__array_namespace__()
    values = xp.where(xp.isfinite(fitness), fitness, -xp.inf)
    ordered = xp.sort(values)
    return xp.searchsorted(ordered, values, side="left"), xp.searchsorted(ordered, values, side="right") - 1


def _range(fitness: Any) -> tuple[Any, Any]:
    xp = fitness.__array_namespace__()
    finite = xp.isfinite(fitness)
    low, high = xp.min(xp.where(finite, fitness, xp.inf)), xp.max(xp.where(finite, fitness, -xp.inf))
    return xp.where(xp.any(finite), low, 0), xp.where(xp.any(finite), high, 0)


def _rounding(low: Any, high: Any) -> Any:
    xp = low.__array_namespace__()
    return 64 * xp.finfo(low.dtype).eps * xp.maximum(xp.abs(low), xp.abs(high))
