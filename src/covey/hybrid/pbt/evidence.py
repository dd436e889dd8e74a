"""Holds back a replacement until the scores show that it is more than chance or an early lead."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey.hybrid.pbt.pbt import Roster

_STANDARD_ERRORS = 3  # a selection compares many pairs, and a run makes many selections


class Evidence(NamedTuple):
    """The rewards [selections, members, episodes] of the latest selections; NaN before a member began."""

    rewards: NDArray[np.float64]

    @classmethod
    def empty(cls, patience: int, members: int, episodes: int) -> Self:
        return cls(np.full((patience, members, episodes), np.nan))

    def added(self, rewards: NDArray[np.float64]) -> Self:
        return type(self)(np.concatenate([self.rewards, rewards.reshape(1, *self.rewards.shape[1:])])[1:])

    def after(self, parents: NDArray[np.int64]) -> Self:
        """Forget the scores of the members that were replaced, which gives each a time of grace."""
        return type(self)(np.where((parents == np.arange(len(parents)))[:, None], self.rewards, np.nan))

    def upheld(self, proposed: Roster, present: Roster, failed: NDArray[np.bool_]) -> Roster:
        """Return the proposed roster, less the replacements that the scores do not yet bear out."""
        if not len(self.rewards):
            return proposed
        sure = failed | [self._trails(member, parent) for member, parent in enumerate(proposed.parents)]
        return Roster(*(np.where(sure, new.T, old.T).T for new, old in zip(proposed, present, strict=True)))

    def _trails(self, member: int, leader: int) -> bool:
        """Return whether a member was behind at every selection, beyond chance, and is not catching up."""
        gaps = self.rewards[:, leader] - self.rewards[:, member]  # they have played from the same starts
        means = gaps.mean(axis=1)
        error = gaps.std() / math.sqrt(max(gaps.size - 1, 1))
        return bool(means.min() > 0 and means[-1] >= means[0] and means.mean() > _STANDARD_ERRORS * error)
