"""The running mean and spread of observations, in float64 and safe from cancellation."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Moments(NamedTuple):
    seen: int
    mean: NDArray[np.float64]  # [features]
    m2: NDArray[np.float64]  # summed squared distances from the mean

    @classmethod
    def empty(cls, features: int) -> Self:
        return cls(0, np.zeros(features), np.zeros(features))

    def std(self) -> NDArray[np.float64]:
        return np.sqrt(self.m2 / self.seen) if self.seen else np.ones_like(self.mean)

    def merged(self, counts: NDArray[np.int64], means: NDArray[np.float64], m2s: NDArray[np.float64]) -> Self:
        """These moments pooled with those of further groups, one a row (Chan's formula)."""
        seen = self.seen + int(counts.sum())
        if seen == self.seen:
            return self
        # Relative to a mean that occurs, so that a constant feature keeps a spread of exactly zero.
        origin = self.mean if self.seen else means[counts.argmax()]
        mean = origin + (counts[:, None] * (means - origin)).sum(axis=0) / seen
        between = self.seen * (origin - mean) ** 2 + (counts[:, None] * (means - mean) ** 2).sum(axis=0)
        return type(self)(seen, mean, self.m2 + m2s.sum(axis=0) + between)
