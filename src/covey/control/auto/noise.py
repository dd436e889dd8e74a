"""The members' noise, and the rule that keeps its size within a useful range."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control.auto.ranking import Scores
from covey.control.auto.settings import GROUP

_SIGNS = np.array([1, -1] * (GROUP // 2), np.float32)
# The correlation between the ranks of mirrored members is -1 on a plain slope, near 0 where chance decides,
# and 1 where any noise only does harm. Between these limits the size is left alone, since a rule that
# followed the correlation would shrink the noise too early to leave a local optimum.
_TOO_SMALL, _TOO_LARGE = -0.75, 0.4
_SMOOTHING, _CHANGE = 0.3, 1.5
_SWEEP = 4.0 ** np.array([0, 1, -1, 2, -2, 3, -3])  # the sizes to try in turn, until members differ
_RANGE = 1e5  # the size stays within this factor of the recipe's


def of_group(seed: int, step: int, group: int, weights: int) -> NDArray[np.float32]:
    """Return the noise [GROUP, weights] of a group's members, in mirrored pairs, at a size of 1."""
    rng = np.random.default_rng(seeds.entropy(seed, seeds.Stream.NOISE, step, group))
    directions = rng.standard_normal((GROUP // 2, weights), np.float32)
    return directions.repeat(2, axis=0) * _SIGNS[:, None]


class NoiseSize(NamedTuple):
    size: float
    correlation: float = 0.0  # the moving average of that between mirrored members
    flat_steps: int = 0  # the number of steps before any members differed, or -1 once some have

    def after(self, scores: Scores, usual: float) -> Self:
        if scores.is_flat:
            if self.flat_steps < 0:
                return self
            before, now = _SWEEP.take([self.flat_steps, self.flat_steps + 1], mode="wrap")
            return self._replace(size=float(self.size * now / before), flat_steps=self.flat_steps + 1)
        correlation = self.correlation + _SMOOTHING * (scores.mirror_correlation - self.correlation)
        factor = _CHANGE if correlation < _TOO_SMALL else 1 / _CHANGE if correlation > _TOO_LARGE else 1
        if factor == 1:
            return type(self)(self.size, correlation, -1)
        return type(self)(min(max(self.size * factor, usual / _RANGE), usual * _RANGE), correlation / 2, -1)
