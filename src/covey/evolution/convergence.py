"""When CMA-ES has nothing more to gain (Hansen 2016, arXiv 1604.00772, section B.3).

No test depends on the fitness's units, so there is no absolute tolerance on it.
"""

import numpy as np
from numpy.typing import NDArray

from covey.fitness import is_flat

_CONDITION = 1e14
_SIGMA_RANGE = (1e-12, 1e20)  # as multiples of the first


class Convergence:
    def __init__(self, size: int, population: int, sigma: float) -> None:
        self._sigma, self._memory = sigma, 30 * size // population
        self._best: list[float] = []
        self._median: list[float] = []

    def reason(self, fitness: NDArray[np.float64], sigma: float, condition: float) -> str | None:
        """Why to stop after one more step, if at all. Failures in `fitness` are minus infinity."""
        ordered = np.sort(fitness)
        self._best.append(ordered[-1])
        self._median.append(ordered[len(ordered) // 2])
        if sigma < _SIGMA_RANGE[0] * self._sigma:
            return "converged"
        if sigma > _SIGMA_RANGE[1] * self._sigma:
            return "diverged"
        if condition > _CONDITION:
            return "condition"
        if len(self._best) % 10:  # the rest read the history, which would be most of a cheap step's time
            return None
        recent = 10 + self._memory
        if len(self._best) >= recent and is_flat(np.array(self._best[-recent:] + self._median[-recent:])):
            return "flat"
        recent = max(120 + self._memory, min(len(self._best) // 5, 20_000))
        if len(self._best) >= recent and not any(_rose(x[-recent:]) for x in (self._best, self._median)):
            return "stagnated"
        return None


def _rose(history: list[float]) -> bool:
    part = 3 * len(history) // 10
    return sorted(history[-part:])[part // 2] > sorted(history[:part])[part // 2]
