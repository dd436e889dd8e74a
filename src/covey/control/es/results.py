"""The result of scoring some members of a population, in a form that merges with its neighbours.

Floating-point sums depend on their order, so the observations' moments are pooled along one fixed binary tree
over the step's episodes. A result keeps only the largest complete subtrees that its episodes cover. It thus
holds O(log episodes) rows of moments, and the total has the same bits wherever the population was cut.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey.control.policy.normalizer import Moments
from covey.control.rollout.types import Episodes


class ControlResult(NamedTuple):
    members: range
    episodes: Episodes  # member by member, without their moments
    subtrees: tuple["_Subtree", ...]  # in order; empty unless the observations were recorded

    @classmethod
    def of(cls, members: range, episodes: Episodes) -> Self:
        """Pool the moments of these members' episodes."""
        first = members.start * len(episodes.reward) // len(members)
        subtrees = _subtrees(first, episodes) if episodes.mean.size else ()
        no_columns = np.empty((len(episodes.reward), 0))
        return cls(members, replace(episodes, mean=no_columns, m2=no_columns), subtrees)

    def merge(self, following: Self) -> Self:
        subtrees = list(self.subtrees)
        for right in following.subtrees:
            while subtrees and subtrees[-1].size == right.size and right.start // right.size % 2:
                left = subtrees.pop()
                right = _Subtree(left.start, 2 * left.size, _pooled(left.moments, right.moments))
            subtrees.append(right)
        members = range(self.members.start, following.members.stop)
        return type(self)(members, Episodes.joined([self.episodes, following.episodes]), tuple(subtrees))

    def merged_into(self, moments: Moments) -> Moments:
        """Return `moments` with the observations of the episodes that succeeded."""
        counts, means, m2s = map(np.concatenate, zip(*(tree.moments for tree in self.subtrees), strict=True))
        return moments.merged(counts[:, 0], means, m2s)


class _Groups(NamedTuple):
    """The moments of groups of observations, with a row for each group."""

    seen: NDArray[np.int64]  # [groups, 1]
    mean: NDArray[np.float64]  # [groups, features]
    m2: NDArray[np.float64]

    def rows(self, rows: slice) -> "_Groups":
        return _Groups(self.seen[rows], self.mean[rows], self.m2[rows])

    def row(self, row: int) -> "_Groups":
        """Copy one row, since a view would keep all the others in memory."""
        return _Groups(self.seen[[row]], self.mean[[row]], self.m2[[row]])


class _Subtree(NamedTuple):
    start: int  # its first episode among the step's, which is a multiple of `size`
    size: int  # a power of two
    moments: _Groups  # one row


def _subtrees(first: int, episodes: Episodes) -> tuple[_Subtree, ...]:
    """Pool episodes a level at a time. A node whose sibling is in another result is set aside."""
    succeeded = episodes.succeeded[:, None]
    columns = episodes.length[:, None], episodes.mean, episodes.m2
    level = _Groups(*(np.where(succeeded, column, 0) for column in columns))
    subtrees, size = [], 1
    while nodes := len(level.seen):
        start = first % 2
        stop = nodes - (nodes - start) % 2
        for row in (*range(start), *range(stop, nodes)):
            subtrees.append(_Subtree((first + row) * size, size, level.row(row)))
        level = _pooled(level.rows(slice(start, stop, 2)), level.rows(slice(start + 1, stop, 2)))
        first, size = (first + start) // 2, 2 * size
    return tuple(sorted(subtrees, key=lambda tree: tree.start))


def _pooled(left: _Groups, right: _Groups) -> _Groups:
    """Chan's formula. Empty groups have a mean of zero, so a constant feature keeps exactly no spread."""
    count, delta = left.seen + right.seen, right.mean - left.mean
    shift = delta * (right.seen / np.maximum(count, 1))
    return _Groups(count, left.mean + shift, left.m2 + right.m2 + shift * left.seen * delta)
