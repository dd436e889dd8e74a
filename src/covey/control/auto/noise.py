"""The members' noise, and the rule that keeps its size within a useful range."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control.auto.settings import GROUP

# Each of a group's directions gives a mirrored pair. Half of the pairs have twice the noise of the others.
_FACTORS = np.array([1, -1, 2, -2] * (GROUP // 4), np.float32) / np.float32(2**0.5)
# The share of the update's weight that goes to the members with more noise is about 0.7 on a slope, 0.5 where
# chance decides, and near 0 where noise only destroys. Between these limits the size is left alone, since a
# rule that followed the share would shrink the noise too early to leave a local optimum.
_TOO_LARGE, _NEUTRAL, _TOO_SMALL = 0.28, 0.45, 0.62
_SMOOTHING, _CHANGE = 0.2, 1.4
_SWEEP = 4.0 ** np.array([0, 1, -1, 2, -2, 3, -3])  # the sizes to try in turn, until members differ
_RANGE = 1e5  # the size stays within this factor of the recipe's


def of_group(seed: int, step: int, group: int, weights: int) -> NDArray[np.float32]:
    """Return the noise [GROUP, weights] of a group's members, at a size of 1."""
    rng = np.random.default_rng(seeds.entropy(seed, seeds.Stream.NOISE, step, group))
    directions = rng.standard_normal((GROUP // 2, weights), np.float32)
    return directions.repeat(2, axis=0) * _FACTORS[:, None]


class NoiseSize(NamedTuple):
    size: float
    share: float = _NEUTRAL  # the moving average of the noisier members' share of the update
    flat_steps: int = 0  # the number of steps before any members differed, or -1 once some have

    def after(self, weights: NDArray[np.float64], usual: float) -> Self:
        if not weights.any():
            if self.flat_steps < 0:
                return self
            before, now = _SWEEP.take([self.flat_steps, self.flat_steps + 1], mode="wrap")
            return self._replace(size=float(self.size * now / before), flat_steps=self.flat_steps + 1)
        noisier = weights.reshape(-1, GROUP)[:, abs(_FACTORS) > 1].sum() / weights.sum()
        share = self.share + _SMOOTHING * (float(noisier) - self.share)
        if _TOO_LARGE <= share <= _TOO_SMALL:
            return type(self)(self.size, share, -1)
        size = self.size * _CHANGE if share > _TOO_SMALL else self.size / _CHANGE
        return type(self)(min(max(size, usual / _RANGE), usual * _RANGE), _NEUTRAL, -1)
