"""The running mean and spread of observations, in float64 and safe from cancellation."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# Constants jitter in their last bits, by these shares of their size.
_FLOAT32_JITTER, _FLOAT64_JITTER = 1e-7, 5e-14
_ZERO_JITTER = 1e-14  # a simulator's zeros are often differences of numbers near 1
_TINIEST = 1e-30  # the inverse of a standard deviation must fit in float32


class Moments(NamedTuple):
    seen: int
    mean: NDArray[np.float64]  # [features]
    m2: NDArray[np.float64]  # summed squared distances from the mean
    still: NDArray[np.int64] | int = 0  # [features]: how many observations came before each first varied
    double: bool = True  # whether the observations have the precision of float64

    @classmethod
    def empty(cls, features: int, double: bool = True) -> Self:
        return cls(0, np.zeros(features), np.zeros(features), np.zeros(features, np.int64), double)

    def std(self) -> NDArray[np.float64]:
        return np.sqrt(self.m2 / self.seen) if self.seen else np.ones_like(self.mean)

    def constant(self) -> NDArray[np.bool_]:
        """Which features have varied by no more than rounding, whatever their unit."""
        std, jitter = self.std(), _FLOAT64_JITTER if self.double else _FLOAT32_JITTER
        around_zero = max(_ZERO_JITTER * min(1.0, std.max()), _TINIEST)
        return np.asarray(std <= np.maximum(jitter * abs(self.mean), around_zero))

    def divisor(self) -> NDArray[np.float64]:
        """What standardises each feature: its standard deviation, or infinity while it is constant.

        The weights on a constant feature are untrained, so one that starts to vary is faded in. If it has
        varied in a share p of the observations, its deviation would make it as large as 1 / sqrt(p). This
        divisor makes it 2p until p is a half, which leaves training the time to fit those weights.
        """
        share = 1 - np.broadcast_to(self.still, self.mean.shape) / max(self.seen, 1)
        gain = np.where(self.constant(), 0, np.sqrt(share) * np.minimum(2 * share, 1))
        return np.asarray(np.divide(self.std(), gain, out=np.full(len(gain), np.inf), where=gain > 0))

    def merged(self, counts: NDArray[np.int64], means: NDArray[np.float64], m2s: NDArray[np.float64]) -> Self:
        """These moments pooled with those of further groups, one a row (Chan's formula)."""
        seen = self.seen + int(counts.sum())
        if seen == self.seen:
            return self
        # Relative to a mean that occurs, so that a constant feature keeps a spread of exactly zero.
        origin = self.mean if self.seen else means[counts.argmax()]
        mean = origin + (counts[:, None] * (means - origin)).sum(axis=0) / seen
        between = self.seen * (origin - mean) ** 2 + (counts[:, None] * (means - mean) ** 2).sum(axis=0)
        pooled = self._replace(seen=seen, mean=mean, m2=self.m2 + m2s.sum(axis=0) + between)
        return pooled._replace(still=np.where(pooled.constant(), seen, self.still))
