"""Variables that take only whole numbers.

The strategy searches real numbers, which are rounded. Left alone, it would shrink the noise until every point
rounds to the same integer, right or wrong. So the noise keeps a margin: a least probability of rounding to
another integer (Hamano et al. 2022, arXiv 2205.13482). As in pycma, the margin is a floor under the spread.
"""

from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from covey.errors import UsageError
from covey.evolution.bounds import FAR, Floats
from covey.evolution.cma import Cma
from covey.evolution.frame import Frame
from covey.evolution.separable import Separable
from covey.evolution.strategy import State, Strategy

_MOST = 0.25  # the largest margin


class Integers:
    def __init__(self, indices: NDArray[np.intp], low: Floats, high: Floats) -> None:
        self.indices, self.others = indices, np.setdiff1d(np.arange(len(low)), indices)
        self._low, self._high = np.ceil(low[indices]), np.floor(high[indices])
        for i in indices[self._low > self._high]:
            raise UsageError(
                f"Variable {i} is an integer, and there is none between its bounds, {low[i]} and {high[i]}."
            )

    @classmethod
    def among(cls, given: Any, low: Floats, high: Floats) -> Self | None:
        """Check the user's `integers` against the flat bounds. Return None if it lists no variable."""
        size = len(low)
        form = (
            f"integers = {given!r:.80} must list indices from 0 to {size - 1}, each once, as in integers=[0]."
            " For a mask, use np.flatnonzero(mask)."
        )
        try:
            listed = np.array([] if given is None else list(given))
        except (TypeError, ValueError):
            raise UsageError(form) from None
        if not listed.size:
            return None
        if listed.ndim != 1 or listed.dtype.kind not in "iu" or listed.min() < -size or listed.max() >= size:
            raise UsageError(form)
        if len(indices := np.unique(listed.astype(np.intp) % size)) < len(listed):
            raise UsageError(form)
        return cls(indices, low, high)

    def __call__(self, points: Floats) -> Floats:
        """Round, and reflect at the bounds, where clipping would leave a plateau to get lost on."""
        x, low, high = np.rint(points[..., self.indices]), self._low, self._high
        count = np.minimum(high / 2 - low / 2, FAR) * 2 + 1
        back = np.remainder(np.maximum(np.maximum(low - x, x - high) - 1, 0), 2 * count)
        back = np.minimum(back, 2 * count - 1 - back)
        points = points.copy()
        points[..., self.indices] = np.where(x < low, low + back, np.where(x > high, high - back, x))
        return self.nearest(points)

    def nearest(self, points: Floats) -> Floats:
        points = points.copy()
        whole = np.clip(np.rint(points[..., self.indices]), self._low, self._high)
        points[..., self.indices] = whole + 0.0  # which turns -0.0 into 0.0
        return points

    def without_bounds(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Return the bounds that are left for the real variables."""
        low, high = low.copy(), high.copy()
        low[self.indices], high[self.indices] = -np.inf, np.inf
        return low, high

    def units(self, units: Floats, sigma: float) -> Floats:
        """Change the units so that the first points reach other integers, and do not wrap around the box."""
        least = _spread(min(_MOST, 1 / len(self.indices)))
        most = np.maximum(self._high / 3 - self._low / 3, least)
        units = units.copy()
        units[self.indices] = np.clip(units[self.indices], least / sigma, most / sigma)
        return units

    def with_margin(
        self, strategy: Strategy, frame: Frame | None, state: State, units: Floats
    ) -> tuple[Frame | None, State]:
        """Restore the margin after a step of a strategy that adapts its noise."""
        least = np.zeros_like(units)
        least[self.indices] = (
            _spread(min(_MOST, 1 / (len(units) * strategy.population))) / units[self.indices]
        )
        if isinstance(strategy, Separable):
            return frame, state._replace(own=np.maximum(state.own, least))
        if not isinstance(strategy, Cma):
            return frame, state
        # The frame takes the change, so the covariance and the paths stay as CMA-ES has learnt them.
        frame = frame or Frame(np.zeros_like(units), np.ones_like(units))
        root = frame.stretched(np.asarray(state.own.root))
        spread = float(state.own.sigma) * np.linalg.norm(np.atleast_2d(root), axis=0)
        # Past a bound, the mean may lie only so far from the next integer that the margin still holds.
        mean, unit = frame(np.asarray(state.mean)), units[self.indices]
        past = np.clip((spread[self.indices] / least[self.indices] - 1) / 2, 0, 0.5)
        mean[self.indices] = np.clip(
            mean[self.indices], (self._low - past) / unit, (self._high + past) / unit
        )
        widened = Frame(mean, frame.axes * np.maximum(least / spread, 1))
        return widened, state._replace(mean=np.zeros_like(mean))  # type: ignore[arg-type]


def _spread(margin: float) -> float:
    """Return the standard deviation at which noise around an integer rounds to another this often."""
    return -0.5 / NormalDist().inv_cdf(margin / 2)
