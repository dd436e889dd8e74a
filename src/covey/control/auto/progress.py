"""Notices when training has stalled.

Steps come in *rounds*. The second half of a round replays the start states of the first, so the two halves
can be compared even where the start state decides most of the reward.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

HALF = 20  # the number of steps in half a round


class Round(NamedTuple):
    levels: NDArray[np.float64]  # one for each step so far, all up to the same horizon

    @classmethod
    def first(cls) -> Self:
        return cls(np.zeros(0))

    def after(self, level: float) -> Self:
        return self._replace(levels=np.append(self.levels, level))

    def seed_step(self, step: int) -> int:
        """Return the step whose start states this one plays."""
        return step - HALF if len(self.levels) >= HALF else step

    @property
    def is_over(self) -> bool:
        return len(self.levels) == 2 * HALF

    @property
    def has_stalled(self) -> bool:
        """Whether the second half gained less than a standard error over the first."""
        gains = self.levels[HALF:] - self.levels[:HALF]
        return bool(gains.mean() <= gains.std(ddof=1) / math.sqrt(HALF))
