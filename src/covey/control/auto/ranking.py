"""Compares the members of a step, whose groups have played from different start states."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey.control.auto.settings import GROUP
from covey.control.es import scoring
from covey.control.rollout.types import MARKS, Episodes
from covey.fitness import by_rank, failures_last, is_flat, log_weights


def centred(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each member's lead over the mean of its group. A member that failed has none."""
    groups = values.reshape(-1, GROUP, *values.shape[1:])
    known = np.isfinite(groups)
    # Subtracting the group's best first makes the leads in a group of equals exactly zero.
    groups = np.where(known, groups, 0) - np.where(known, groups, -np.inf).max(axis=1, keepdims=True)
    groups = np.where(known, groups, 0)
    means = groups.sum(axis=1, keepdims=True) / np.maximum(known.sum(axis=1, keepdims=True), 1)
    return np.where(known, groups - means, 0).reshape(values.shape)


class Scores(NamedTuple):
    """A step's episodes, with one row for each member."""

    reward: NDArray[np.float64]
    length: NDArray[np.int64]
    stopped: NDArray[np.bool_]  # by the horizon or by an early end
    unshifted: NDArray[np.float64]  # [members, marks]: the reward so far
    curve: NDArray[np.float64]  # the same, less the shift for each step; NaN once the episode was stopped
    fitness: NDArray[np.float64]  # [groups, GROUP]; NaN for a member that failed
    weights: NDArray[np.float64]  # in the update: 0 for the worse half, and for all if none is better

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
        fitness = np.where(behind, worst, fitness)
        leads = np.where(np.isfinite(fitness).ravel(), centred(fitness.ravel()), np.nan)
        if all(map(is_flat, fitness)):
            weights = np.zeros(count)
        else:
            weights = by_rank(failures_last(leads), log_weights((count + 1) / 2)) * np.isfinite(leads)
        return cls(episodes.reward, length, stopped, unshifted, curve, fitness, weights)

    @property
    def is_flat(self) -> bool:
        return not self.weights.any()

    @property
    def mirror_correlation(self) -> float:
        """The correlation between the ranks, within their group, of the two members of a pair."""
        fitness = failures_last(self.fitness.ravel()).reshape(-1, GROUP, 1)
        others = fitness.transpose(0, 2, 1)
        ranks = ((fitness > others).sum(axis=2) - (fitness < others).sum(axis=2)).reshape(-1, 2)
        return float(2 * ranks.prod(axis=1).sum() / max((ranks**2).sum(), 1))

    def rate(self, members: NDArray[np.bool_], start: int | None, end: int) -> float:
        """Return some members' mean reward for a step between two marks, or NaN if they took no steps."""
        reward, steps = self.curve[members, end].sum(), np.minimum(self.length[members], MARKS[end]).sum()
        if start is not None:
            reward -= self.curve[members, start].sum()
            steps -= np.minimum(self.length[members], MARKS[start]).sum()
        return float(reward / steps) if steps else math.nan

    def level(self, mark: int) -> float:
        """Return the mean reward, up to a mark, of the better half of each group."""
        groups = np.sort(failures_last(self.curve[:, mark]).reshape(-1, GROUP), axis=1)
        return float(groups[:, GROUP // 2 :].mean())
