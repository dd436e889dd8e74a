"""Compares the members of a step, whose groups have played from different start states."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey.control.auto.settings import GROUP
from covey.control.es import scoring
from covey.control.rollout.types import MARKS, Episodes
from covey.fitness import by_rank, failures_last, is_flat, log_weights


def centred(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each member's lead over the mean of its group. A member that failed has none."""
    groups = values.reshape(-1, GROUP)
    known = np.isfinite(groups)
    # Subtracting the group's best first makes the leads in a group of equals exactly zero.
    groups = np.where(known, groups, 0) - np.where(known, groups, -np.inf).max(axis=1, keepdims=True)
    groups = np.where(known, groups, 0)
    means = groups.sum(axis=1, keepdims=True) / np.maximum(known.sum(axis=1, keepdims=True), 1)
    return np.where(known, groups - means, 0).ravel()


class Scores(NamedTuple):
    """A step's episodes, with one row for each member."""

    reward: NDArray[np.float64]
    length: NDArray[np.int64]
    stopped: NDArray[np.bool_]  # by the horizon or by an early end
    unshifted: NDArray[np.float64]  # [members, marks]: the reward so far
    curve: NDArray[np.float64]  # the same, less the shift for each step; NaN once the episode was stopped
    weights: NDArray[
        np.float64
    ]  # in the update; they are 0 for the worse half, and for all if none is better

    @classmethod
    def of(cls, episodes: Episodes, shift: float, horizon: int | None) -> Self:
        count, length = len(episodes.reward), episodes.length
        stopped = np.zeros(count, bool) if episodes.stopped is None else episodes.stopped
        unshifted = (
            np.tile(episodes.reward[:, None], len(MARKS)) if episodes.curve is None else episodes.curve
        )
        curve = unshifted - shift * np.minimum(MARKS, length[:, None])
        curve[~episodes.succeeded[:, None] | (stopped[:, None] & (length[:, None] < MARKS))] = np.nan
        behind = (stopped & (length != horizon)).reshape(-1, GROUP)
        fitness = scoring.fitness(episodes, count, shift).reshape(-1, GROUP)
        # A member that was ended early counts as level with the worst of its group that was not.
        worst = np.where(behind | np.isnan(fitness), np.inf, fitness).min(axis=1, keepdims=True)
        fitness = np.where(behind, worst, fitness).ravel()
        leads = np.where(np.isfinite(fitness), centred(fitness), np.nan)
        if all(map(is_flat, fitness.reshape(-1, GROUP))):
            weights = np.zeros(count)
        else:
            weights = by_rank(failures_last(leads), log_weights((count + 1) / 2)) * np.isfinite(leads)
        return cls(episodes.reward, length, stopped, unshifted, curve, weights)

    @property
    def is_flat(self) -> bool:
        return not self.weights.any()

    def level(self, mark: int) -> float:
        """Return the mean reward, up to a mark, of the better half of each group."""
        groups = np.sort(failures_last(self.curve[:, mark]).reshape(-1, GROUP), axis=1)
        return float(groups[:, GROUP // 2 :].mean())
