"""Reads the numbers that a user passes, or that a user's function returns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from covey.errors import UsageError
from covey.evolution.bounds import Floats

# A start such as all zeros may be the only point where a function is undefined. Any other error will recur.
UNDEFINED = (ArithmeticError, ValueError)


def numbers(value: Any, source: str, shape: tuple[int, ...] | None = None) -> Floats:
    """Copy `value` as float64. NumPy alone would read None as NaN, and drop an imaginary part."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "cSU":
            raise TypeError
        array = np.vectorize(float, [float])(array) if array.dtype == object else array.astype(float)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{source} {value!r:.80}. Use real numbers, with NaN for a failure.") from None
    if shape is not None and array.shape != shape:
        raise UsageError(f"{source} the shape {array.shape}. It must be {shape}, one number for each point.")
    return array


def values_at(f: Callable[[Any], Any], points: Floats, batched: bool) -> list[float]:
    """Call `f` on a stack of points, or on each of them."""
    if not batched:
        return [_number(f(point)) for point in points]
    source = f"For points of shape {points.shape}, f returned"
    values: list[float] = numbers(f(points), source, points.shape[:1]).tolist()
    return values


def _number(value: Any) -> float:
    if isinstance(value, float):
        return float(value)
    array = numbers(value, "f returned")
    if array.size != 1:
        raise UsageError(f"f returned the shape {array.shape} for one point. It must return one number.")
    return float(array.item())
