"""Playing whole episodes on a batch of slots. Each leaves the batch as it ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from covey.control.exploration import Exploration
from covey.control.moments import Moments
from covey.control.networks.rowwise import Rowwise
from covey.control.policy import Policy
from covey.control.slots import Rewards, Slots


class EpisodeError(Exception):
    """What the environment did, as the end of a sentence that starts "The environment"."""


@dataclass
class Episodes:
    """One row for each episode."""

    reward: NDArray[np.float64]  # NaN for one that failed
    length: NDArray[np.int64]
    parts: NDArray[np.float64]  # [n, parts]
    # Moments of the observations that were acted on, [n, features]. No columns unless asked for.
    mean: NDArray[np.float64]
    m2: NDArray[np.float64]
    steps: Any = None  # if they were recorded: an array of objects, each an episode's Transitions
    residual: Any = None  # if the rewards were summed in float32: what that rounded off

    @classmethod
    def failed(cls, n: int, parts: int, features: int) -> Self:
        moments = np.zeros((2, n, features))
        return cls(np.full(n, np.nan), np.zeros(n, np.int64), np.zeros((n, parts)), moments[0], moments[1])

    @classmethod
    def from_sums(cls, reward: Any, length: Any, parts: Any, origin: Any, sums: Any, squares: Any) -> Self:
        """From the sums, and summed squares, of each episode's observations around its `origin`."""
        shift = sums / np.maximum(length, 1)[:, None]
        m2 = np.maximum(squares - shift * sums, 0)
        sound = (abs(reward) < _HUGE) & (m2 < _HUGE).all(axis=1)
        return cls(np.where(sound, reward, np.nan), length, parts, origin + shift, m2)

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """Without their steps."""
        if len(batches) == 1:
            return batches[0]
        names = [name for name, x in vars(batches[0]).items() if name != "steps" and x is not None]
        return cls(**{name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names})

    def __setitem__(self, rows: Any, other: Self) -> None:
        for field in fields(self):
            if (column := getattr(self, field.name)) is not None:
                column[rows] = getattr(other, field.name)

    @property
    def whole(self) -> NDArray[np.bool_]:
        return np.isfinite(self.reward)

    def merged_into(self, moments: Moments) -> Moments:
        whole = self.whole
        return moments.merged(self.length[whole], self.mean[whole], self.m2[whole])

    def summary(self, part_names: tuple[str, ...]) -> dict[str, Any]:
        """Means over the episodes that did not fail, and the count of those that did."""
        whole = self.whole
        columns = {"reward": self.reward, "length": self.length}
        columns |= {f"parts/{name}": self.parts[:, i] for i, name in enumerate(part_names)}
        means = {
            name: float(values[whole].mean()) if whole.any() else None for name, values in columns.items()
        }
        return means | {"failed": int((~whole).sum())}


@dataclass
class Job:
    policy: Policy
    seeds: NDArray[np.int64]
    weights: NDArray[np.float32] | None  # [n, size]: one row for each episode, in place of the policy's own
    observe: bool  # whether to gather moments
    tolerant: bool  # whether an error fails only its episode
    record: Exploration | None = None  # how to act, if every step is to be kept


# The update squares rewards and observations, so past this they count as not finite.
_HUGE = 1e100
# Observed numbers between two tallies: enough to hide the calls, and few enough to stay cached.
_BULK = 32_768


def play(slots: Slots, job: Job, respond: Any = None) -> tuple[Episodes, str | None]:
    """Episode i runs in slot i. Also returns the first error that was tolerated."""
    policy, n, respond = job.policy, len(job.seeds), respond or job.policy.respond
    weights = policy.weights[None] if job.weights is None else job.weights
    layers, live = policy.layers(weights), np.arange(n, dtype=np.int32)
    apart = job.weights is not None and isinstance(policy.network, Rowwise)
    features, terminated, truncated, errors = slots.reset(live, job.seeds)
    tally = _Tally(features[:, : None if job.observe else 0], len(slots.description.parts))
    acted_on: list[NDArray[np.float64]] = []
    untallied, first_error = 0, None
    while True:
        if errors:
            first_error = first_error or next(iter(errors.values()))
            if not job.tolerant:
                raise EpisodeError(first_error)
            tally.reward[list(errors)] = np.nan
        # An argmax would hide a NaN, and the normaliser would keep it for good.
        if not math.isfinite(np.vdot(features, features)):
            blind = ~((abs(features) < _HUGE).all(axis=1) | terminated | truncated)
            tally.reward[live[blind]], terminated = np.nan, terminated | blind
        if np.count_nonzero(terminated) or np.count_nonzero(truncated):
            (going,) = (~(terminated | truncated)).nonzero()
            live, features = live[going], features.take(going, axis=0)
            if apart:  # its layers are dear to make
                layers = [layers[row] for row in going]
            elif job.weights is not None:
                weights = weights.take(going, axis=0)
                layers = policy.layers(weights)
        over = not len(live)
        if untallied >= (1 if over else _BULK):
            tally.add(slots.rewards(), acted_on)
            acted_on, untallied = [], 0
        if over:
            return tally.episodes(), first_error
        acted_on.append(features)
        untallied += features.size
        features, terminated, truncated, errors = slots.step(live, respond(layers, features))


class _Tally:
    """Running sums. `add.at` adds each episode's terms in order of time, whatever else is in the batch."""

    def __init__(self, first: NDArray[np.float64], parts: int) -> None:
        n = len(first)
        self.reward, self._parts, self._length = np.zeros(n), np.zeros((parts, n)), np.zeros(n, np.int64)
        # Sums are taken around the first observation: around zero, a large mean would drown a small spread.
        self._origin, self._sums, self._squares = first.astype(np.float64), *np.zeros((2, *first.shape))
        self._cells = np.arange(first.size).reshape(first.shape)

    def add(self, rewards: Rewards, acted_on: list[NDArray[np.float64]]) -> None:
        ids = rewards.ids.astype(np.intp)
        np.add.at(self._length, ids, 1)
        np.add.at(self.reward, ids, rewards.reward)
        for total, part in zip(self._parts, rewards.parts, strict=True):
            np.add.at(total, ids, part)
        if self._origin.size:
            # Flat, because `add.at` is only quick in one dimension.
            cells = self._cells.take(ids, axis=0).ravel()
            offsets = (np.concatenate(acted_on) - self._origin.take(ids, axis=0)).ravel()
            np.add.at(self._sums.ravel(), cells, offsets)
            np.add.at(self._squares.ravel(), cells, offsets * offsets)

    def episodes(self) -> Episodes:
        return Episodes.from_sums(
            self.reward, self._length, self._parts.T, self._origin, self._sums, self._squares
        )
