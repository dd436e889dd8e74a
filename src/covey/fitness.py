"""Fitness shaping, for any array library. Higher fitness is better, and NaN marks a failed member."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

Fitness = TypeVar("Fitness", bound=Any)  # [members]

_FLOAT32_EPSILON = 2.0**-23
# Fitness whose range is below this fraction of its magnitude can take fewer than 256 float32 values.
_NARROW_RANGE = 2.0**-15


def is_flat(fitness: Any) -> Any:
    """Return whether no member beat another by more than rounding error. A failed member counts as worse."""
    xp = fitness.__array_namespace__()
    finite = xp.isfinite(fitness)
    low, high = _range(fitness)
    return ~xp.any(finite) | (xp.all(finite) & (high - low <= _rounding(low, high)))


def refined(fitness: Fitness, sums: Any, residuals: Any, length: Any) -> Fitness:
    """Return `fitness` or, if float32 sums have blurred it, each member's exact lead over the worst.

    `sums` has shape [members, episodes], and each entry is the sum of up to `length` rewards. `residuals`
    holds the rounding errors of those sums.
    """
    xp = fitness.__array_namespace__()
    low, high = _range(fitness)
    size = xp.maximum(xp.abs(low), xp.abs(high))
    leads = xp.mean((sums - low) + residuals, axis=1)
    least, most = _range(leads)
    # Each reward was itself rounded, so differences within that error are not real.
    significant = most - least > 2 * _FLOAT32_EPSILON * size / xp.sqrt(xp.maximum(length, 1))
    result: Fitness = xp.where((high - low < _NARROW_RANGE * size) & significant, leads, fitness)
    return result


def failures_last(fitness: Fitness) -> Fitness:
    """Place failed members just below the worst one, so they rank last but do not swamp other differences."""
    xp = fitness.__array_namespace__()
    low, high = _range(fitness)
    rounding = _rounding(low, high)
    gap = xp.where(high - low > rounding, (high - low) / fitness.shape[0] + rounding, 1 + xp.abs(low))
    filled: Fitness = xp.where(xp.isfinite(fitness), fitness, low - gap)
    return filled


def centered_ranks(fitness: Fitness) -> Fitness:
    """Return ranks scaled to [-0.5, 0.5]. Ties share their mean rank, and failed members come last."""
    xp = fitness.__array_namespace__()
    first, last = _tie_positions(fitness)
    ranks: Fitness = xp.astype(first + last, fitness.dtype) / (2 * (fitness.shape[0] - 1)) - 0.5
    return ranks


def by_rank(fitness: Fitness, table: Sequence[float]) -> Fitness:
    """Give each member the entry of `table` for its rank, best first. Ranks beyond the table get zero.

    Ties share the mean of their entries, and failed members come last.
    """
    xp = fitness.__array_namespace__()
    first, last = _tie_positions(fitness)
    entries = xp.asarray([0.0] * (fitness.shape[0] - len(table)) + [*reversed(table)], dtype=fitness.dtype)
    sums = xp.cumulative_sum(entries, include_initial=True)
    shared = (sums[last + 1] - sums[first]) / xp.astype(last + 1 - first, fitness.dtype)
    weights: Fitness = xp.where(first == last, entries[first], shared)
    return weights


def agreement(rewards: Any) -> float | None:
    """Return the rank correlation of [members, episodes] rewards between two halves of the episodes.

    The result is the mean over a few splits, or None if no split ranks the members on both halves.
    """
    xp, count = rewards.__array_namespace__(), rewards.shape[1]
    order = xp.arange(count)
    halves = [(order + shift) % count < count // 2 for shift in range(min(count // 2, 4))]
    if count > 2:
        halves.append(order % 2 == 0)
    correlations = []
    for half in halves:
        one, other = (centered_ranks(xp.sum(rewards[:, side], axis=1)) for side in (half, ~half))
        if scale := float(xp.sqrt((one @ one) * (other @ other))):
            correlations.append(float(one @ other) / scale)
    return sum(correlations) / len(correlations) if correlations else None


def log_weights(top: float) -> list[float]:
    """Return weights proportional to ln(top) - ln(rank) for the ranks 1, 2, ... below `top`, with sum 1."""
    weights = [math.log(top / rank) for rank in range(1, math.ceil(top))]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _tie_positions(fitness: Any) -> tuple[Any, Any]:
    """Return, for each member, the first and last position of its ties, counted from the worst."""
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
