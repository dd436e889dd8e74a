"""Statistics of the training episodes, which continue from one segment into the next."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey.fitness import is_flat
from covey.run.protocols import Row

_ENOUGH_TO_TELL = 20  # equal rewards mean nothing before this many episodes have ended


class EpisodeStats(NamedTuple):
    """The columns are an episode's reward, its length and the parts of its reward."""

    carried: NDArray[np.float64]  # [environments, columns]: the episodes in progress
    latest: NDArray[np.float64]  # means over the last segment in which an episode ended, or NaN before that
    extremes: NDArray[np.float64]  # the lowest and the highest reward of the entire run
    ended: NDArray[np.int64]

    @classmethod
    def empty(cls, envs: int, parts: int) -> Self:
        nothing = np.full(2 + parts, np.nan)
        return cls(np.zeros((envs, 2 + parts)), nothing, nothing[:2], np.zeros((), np.int64))

    def record(
        self, reward: Any, over: Any, parts: Any, abandoned: Any, part_names: tuple[str, ...]
    ) -> tuple[Self, Row]:
        """Add a step's segment, and return its metrics too. `abandoned` episodes were dropped before it."""
        stats, lost = self, 0
        if abandoned is not None and (lost := int(abandoned.sum())):
            stats = self._replace(carried=np.where(abandoned[:, None], 0, self.carried))
        stats, succeeded, failed = stats.after(reward, np.asarray(over), np.asarray(parts))
        return stats, stats.summary(part_names) | {"episodes": succeeded, "failed": failed + lost}

    def after(self, reward: Any, over: Any, parts: Any) -> tuple[Self, int, int]:
        """Add a segment, and count the episodes that succeeded and that failed in it."""
        # Each environment's episodes get consecutive numbers, the last being the one still in progress.
        ends = over.sum(axis=0)
        last = np.cumsum(ends + 1) - 1
        episode = (last - ends + np.cumsum(over, axis=0) - over).ravel()
        columns = (reward.ravel(), None, *parts.reshape(reward.size, parts.shape[2]).T)
        totals = np.stack([np.bincount(episode, x, last[-1] + 1) for x in columns], axis=1)
        totals[last - ends] += self.carried
        finished = np.delete(totals, last, axis=0)
        succeeded = finished[np.isfinite(finished).all(axis=1)]
        stats = self._replace(carried=totals[last])
        if len(succeeded):
            rewards = np.append(self.extremes, succeeded[:, 0])
            extremes = np.array([np.nanmin(rewards), np.nanmax(rewards)], np.float64)
            stats = type(self)(
                totals[last], succeeded.mean(axis=0), extremes, np.array(self.ended + len(succeeded))
            )
        return stats, len(succeeded), len(finished) - len(succeeded)

    def summary(self, part_names: tuple[str, ...]) -> Row:
        names = ["reward", "length", *(f"parts/{name}" for name in part_names)]
        means = self.latest.tolist() if self.ended else [None] * len(names)
        flat = self.ended >= _ENOUGH_TO_TELL and is_flat(self.extremes)
        return dict(zip(names, means, strict=True)) | {"flat": int(flat)}
