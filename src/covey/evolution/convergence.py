"""The stopping criteria of CMA-ES (Hansen 2016, arXiv 1604.00772, section B.3).

No criterion depends on the units of the fitness, so none has an absolute tolerance on it.
"""

import numpy as np

from covey.evolution.bounds import Floats
from covey.fitness import is_flat

_STRETCH = 1e40  # past this ratio between two variables' scales, some variable has no effect
_SHRUNK = 1e-12  # relative to the first sigma
_DIGITS = 1e-10  # relative to a variable's own size
_RIDGE, _CRAWL = 1e9, 1e-4  # the condition number, and the share of the first sigma, of a search that crawls
_OUTCLASSED = 300  # a search cannot catch up with a lead this many times the range of its recent values


class Convergence:
    def __init__(self, size: int, population: int, sigma: float) -> None:
        self._sigma, self._memory = sigma, 30 * size // population
        self._best: list[float] = []
        self._median: list[float] = []

    @property
    def history(self) -> Floats:
        """The best and the median value of each step, [2, steps]."""
        return np.array([self._best, self._median])

    @history.setter
    def history(self, history: Floats) -> None:
        self._best, self._median = history.tolist()

    def reason(
        self, fitness: Floats, sigma: float, stretch: float, points: Floats, start: Floats
    ) -> str | None:
        """Record a step, and return the reason to stop, if any. Failures in `fitness` are minus infinity.

        `stretch` is the frame's, `points` are the next step's, and `start` is x0.
        """
        ordered = np.sort(fitness) if len(fitness) else [-np.inf]  # no point may have been feasible
        self._best.append(ordered[-1])
        self._median.append(ordered[len(ordered) // 2])
        if sigma < _SHRUNK * self._sigma and self._settled(points, start):
            return "converged"
        if stretch > _STRETCH:
            return "condition"
        if len(self._best) % 10:  # the other criteria read the history, which would dominate a cheap step
            return None
        recent = 10 + self._memory
        if len(self._best) >= recent and is_flat(np.array(self._best[-recent:] + self._median[-recent:])):
            return "flat"
        recent = max(120 + self._memory, min(len(self._best) // 5, 20_000))
        if len(self._best) >= recent and not any(_rose(x[-recent:]) for x in (self._best, self._median)):
            return "stagnated"
        return None

    def is_outclassed(self, rival: float) -> bool:
        """Tell whether the search is settling on a peak far below `rival`, which is not worth polishing."""
        recent = 10 + self._memory
        if len(self._best) < recent:
            return False
        high, low = max(self._best[-recent:]), min(self._median[-recent:])
        return bool(low > -np.inf and (rival - high) / _OUTCLASSED > high - low)

    def is_crawling(self, sigma: float, condition: float) -> bool:
        """Tell whether the search inches along a sharp ridge, while its values draw no closer together."""
        recent = 120 + self._memory
        if condition < _RIDGE or sigma > _CRAWL * self._sigma or len(self._best) < recent:
            return False
        best, median = np.array([self._best[-recent:], self._median[-recent:]])
        return bool(np.isfinite(median).all()) and not _rose((median - best).tolist())

    def _settled(self, points: Floats, start: Floats) -> bool:
        """Tell whether each variable is known to ten digits, or is negligible beside x0 and the first sigma.

        A small sigma is not enough, since a variable may be far smaller than the first sigma was.
        """
        zero = _SHRUNK**2 * np.where(start == 0, self._sigma, np.minimum(abs(start), self._sigma))
        return bool((np.ptp(points, axis=0) <= np.maximum(_DIGITS * abs(points[-1]), zero)).all())


def _rose(history: list[float]) -> bool:
    part = 3 * len(history) // 10
    return sorted(history[-part:])[part // 2] > sorted(history[:part])[part // 2]
