"""The rewards of training episodes, which run on from one segment to the next."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey.fitness import is_flat
from covey.run.protocols import Row

_ENOUGH_TO_TELL = 20  # episodes, before equal rewards mean anything


class EpisodeStats(NamedTuple):
    """Its columns are an episode's reward, its length and its reward's parts."""

    carried: NDArray[np.float64]  # [environments, columns]: the episodes in progress
    latest: NDArray[np.float64]  # means over the last segment in which any ended. NaN before that.
    extremes: NDArray[np.float64]  # the least and the most reward of the whole run
    ended: NDArray[np.int64]

    @classmethod
    def blank(cls, envs: int, parts: int) -> Self:
        nothing = np.full(2 + parts, np.nan)
        return cls(np.zeros((envs, 2 + parts)), nothing, nothing[:2], np.zeros((), np.int64))

    def entered(
        self, reward: Any, over: Any, parts: Any, abandoned: Any, part_names: tuple[str, ...]
    ) -> tuple[Self, Row]:
        """With a round added, and that round's metrics. `abandoned` episodes were given up before it."""
        ledger, lost = self, 0
        if abandoned is not None and (lost := int(abandoned.sum())):
            ledger = self._replace(carried=np.where(abandoned[:, None], 0, self.carried))
        ledger, whole, failed = ledger.after(reward, np.asarray(over), np.asarray(parts))
        return ledger, ledger.summary(part_names) | {"episodes": whole, "failed": failed + lost}

    def after(self, reward: Any, over: Any, parts: Any) -> tuple[Self, int, int]:
        """With a segment's steps added, and how many episodes it ended whole and failed."""
        # Each environment's episodes get consecutive numbers, the last being the one that goes on.
        ends = over.sum(axis=0)
        last = np.cumsum(ends + 1) - 1
        episode = (last - ends + np.cumsum(over, axis=0) - over).ravel()
        columns = (reward.ravel(), None, *parts.reshape(reward.size, parts.shape[2]).T)
        totals = np.stack([np.bincount(episode, x, last[-1] + 1) for x in columns], axis=1)
        totals[last - ends] += self.carried
        finished = np.delete(totals, last, axis=0)
        whole = finished[np.isfinite(finished).all(axis=1)]
        ledger = self._replace(carried=totals[last])
        if len(whole):
            rewards = np.append(self.extremes, whole[:, 0])
            extremes = np.array([np.nanmin(rewards), np.nanmax(rewards)], np.float64)
            ledger = type(self)(totals[last], whole.mean(axis=0), extremes, np.array(self.ended + len(whole)))
        return ledger, len(whole), len(finished) - len(whole)

    def summary(self, part_names: tuple[str, ...]) -> Row:
        names = ["reward", "length", *(f"parts/{name}" for name in part_names)]
        means = self.latest.tolist() if self.ended else [None] * len(names)
        flat = self.ended >= _ENOUGH_TO_TELL and is_flat(self.extremes)
        return dict(zip(names, means, strict=True)) | {"flat": int(flat)}
