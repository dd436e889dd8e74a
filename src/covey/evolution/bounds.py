"""A map from all of space onto a box, so that any strategy can search within bounds.

The map is the identity inside, a parabola near each bound and a reflection beyond, like pycma's. Clipping
would leave a plateau outside on which the search gets lost; here an optimum on a bound is a smooth peak.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import UsageError

Floats = NDArray[np.float64]

_FORM = "bounds is (low, high), each a number, an array of x0's shape, or None."
FAR = 1e300  # beyond this a bound is only clipped to, so that the box's width cannot overflow


def limits(bounds: Any, start: Floats) -> tuple[Floats, Floats]:
    """Return the user's lower and upper bounds as flat arrays, with infinities where there are none."""
    bounds = (None, None) if bounds is None else bounds
    if start.shape == (2,) and isinstance(bounds, list) and all(type(x) is tuple for x in bounds):
        raise UsageError(
            f"bounds = {bounds!r:.80} could be a pair for each coordinate, as in SciPy. {_FORM} "
            "Write ([low0, low1], [high0, high1])."
        )
    try:
        low, high = (
            np.broadcast_to(np.array(default if side is None else side, float), start.shape).ravel()
            for side, default in zip(bounds, (-np.inf, np.inf), strict=True)
        )
    except (TypeError, ValueError):
        raise UsageError(f"These bounds do not fit an x0 of shape {start.shape}. {_FORM}") from None
    start = start.ravel()
    if (outside := np.flatnonzero(~((low <= start) & (start <= high)))).size:
        i = outside[0]
        raise UsageError(
            f"Entry {i} of x0 is {start[i]}, which is not between its bounds, {low[i]} and {high[i]}. {_FORM}"
        )
    return low, high


class Box:
    def __init__(self, bounds: Any, start: Floats, sigma: float | Floats) -> None:
        self._start, self._limits = start.ravel(), limits(bounds, start)
        low, high = np.clip(self._limits, -FAR, FAR)
        # Where the box is narrower than the noise, shrink the noise, or all points would look alike.
        self._margin = np.where(high > low, np.minimum(sigma, (high - low) / 4), sigma)
        self._scale = self._margin / sigma
        self._low, self._high = low - self._margin, high + self._margin

    @property
    def limits(self) -> tuple[Floats, Floats]:
        return self._limits

    @property
    def start(self) -> Floats:
        return self._start

    def __call__(self, points: Floats) -> Floats:
        low, high, margin = self._low, self._high, self._margin
        x = np.where(self._scale < 1, self._start + self._scale * (points - self._start), points)
        beyond = np.maximum(low - x, x - high)
        width = high - low
        back = np.remainder(np.maximum(beyond, 0), 2 * width)
        back = np.minimum(back, 2 * width - back)
        x = np.where(x < low, low + back, np.where(x > high, high - back, x))
        above, below = np.minimum(x - low, 2 * margin), np.minimum(high - x, 2 * margin)
        x = np.where(above < 2 * margin, self._limits[0] + above**2 / (4 * margin), x)
        x = np.where(below < 2 * margin, self._limits[1] - below**2 / (4 * margin), x)
        return np.clip(x, *self._limits)
