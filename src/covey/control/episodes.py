"""Playing whole episodes on a batch of slots. Each leaves the batch as it ends."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from covey.control.policy import Policy
from covey.control.slots import Slots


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

    @classmethod
    def failed(cls, n: int, parts: int, features: int) -> Self:
        moments = np.zeros((2, n, features))
        return cls(np.full(n, np.nan), np.zeros(n, np.int64), np.zeros((n, parts)), moments[0], moments[1])

    def __setitem__(self, rows: Any, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)

    @property
    def whole(self) -> NDArray[np.bool_]:
        return np.isfinite(self.reward)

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


# The update squares rewards and observations, so past this they count as not finite.
_HUGE = 1e100


def play(slots: Slots, job: Job) -> tuple[Episodes, str | None]:
    """Episode i runs in slot i. Also returns the first error that was tolerated."""
    policy, n = job.policy, len(job.seeds)
    weights = policy.weights[None] if job.weights is None else job.weights
    layers, live = policy.layers(weights), np.arange(n, dtype=np.int32)
    outcome = slots.reset(live, job.seeds)
    # Sums are taken around the first observation, so that a large mean does not drown a small spread.
    origin = outcome.features[:, : None if job.observe else 0].copy()
    sums, squares = np.zeros_like(origin), np.zeros_like(origin)
    total, parts = np.zeros(n), np.zeros_like(outcome.parts)
    results = Episodes.failed(n, len(parts), origin.shape[1])
    length, first_error = 0, None
    while True:
        features, ended = outcome.features, outcome.terminated | outcome.truncated
        total += outcome.reward
        parts += outcome.parts
        if outcome.errors:
            first_error = first_error or next(iter(outcome.errors.values()))
            if not job.tolerant:
                raise EpisodeError(first_error)
        if not math.isfinite(features.sum()):  # an argmax would hide it, and the normaliser would keep it
            blind = ~(np.isfinite(features).all(axis=1) | ended)
            total[blind], ended = np.nan, ended | blind
        if ended.any():
            shift = sums[ended] / max(length, 1)
            m2 = np.maximum(squares[ended] - shift * sums[ended], 0)
            sound = (abs(total[ended]) < _HUGE) & (m2 < _HUGE).all(axis=1)
            reward = np.where(sound, total[ended], np.nan)
            lengths = np.full(len(reward), length)
            results[live[ended]] = Episodes(reward, lengths, parts[:, ended].T, origin[ended] + shift, m2)
            if ended.all():
                return results, first_error
            go = ~ended
            live, features, total, parts = live[go], features[go], total[go], parts[:, go]
            origin, sums, squares = origin[go], sums[go], squares[go]
            if job.weights is not None:
                weights = weights[go]
                layers = policy.layers(weights)
        if job.observe:
            offset = features - origin
            sums += offset
            offset *= offset
            squares += offset
        outcome = slots.step(live, policy.respond(layers, features))
        length += 1
