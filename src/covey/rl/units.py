"""The units in which a learner sees its samples, so that it learns alike whatever the task's own are.

Critics, temperatures and optimisers suit rewards near 1. Rewards of an ordinary size reach the learner
unchanged, and others as (reward - shift) / unit. A critic must learn anew when those two change, so they
stay for as long as they keep the rewards ordinary.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey.control.policy.policy import Policy
from covey.control.rollout.types import LARGEST, Transitions
from covey.rl.learner import Band
from covey.run.protocols import Arrays, Row

_YOUNG = 2000  # samples in which the units may change at little cost
_SLACK = 30  # how much wider the band is after those
_ENOUGH = 1000  # samples to watch before changing the units of a critic that is already trained
_FAR = 2.0**12  # times a feature's range: from here on, the buffer holds its distance from an origin
_PREFIX = "units."


class RewardStats(NamedTuple):
    """The statistics of all rewards so far."""

    seen: int = 0
    mean: float = 0.0
    variance: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def after(self, rewards: NDArray[np.float64]) -> "RewardStats":
        share, mean = rewards.size / (self.seen + rewards.size), float(rewards.mean())
        deviations, move = rewards - mean, mean - self.mean
        variance = (1 - share) * (self.variance + share * move**2)
        variance += share * float(deviations @ deviations) / rewards.size
        low, high = min(self.low, float(rewards.min())), max(self.high, float(rewards.max()))
        return RewardStats(self.seen + rewards.size, self.mean + share * move, variance, low, high)

    def size(self, shift: float) -> float:
        """The root mean square, once shifted."""
        return math.sqrt(self.variance + (self.mean - shift) ** 2)

    def peak(self, shift: float) -> float:
        return max(abs(self.low - shift), abs(self.high - shift))


class Lengths(NamedTuple):
    """What shows whether a policy can end an episode early. If it can, a shift changes the best policy."""

    ages: NDArray[np.int64]  # of the episodes in progress
    earliest: float = math.inf  # termination
    longest: int = 0

    @property
    def vary(self) -> bool:
        return self.earliest < self.longest

    def after(self, over: NDArray[np.bool_], terminated: NDArray[np.bool_]) -> "Lengths":
        if self.vary:
            return self
        time = np.arange(1, len(over) + 1)[:, None]
        starts = np.maximum.accumulate(np.vstack([-self.ages, np.where(over, time, -self.ages)]))
        ages = time - starts[:-1]
        earliest = min(self.earliest, float(ages[terminated].min())) if terminated.any() else self.earliest
        return Lengths(len(over) - starts[-1], earliest, max(self.longest, int(ages.max())))


class Units(NamedTuple):
    lengths: Lengths
    # Samples are float32, and are kept as their distances from these two, which the first samples decide.
    origin: NDArray[np.float64]  # of observations
    base: float = 0.0  # of rewards
    shift: float = 0.0
    unit: float = 1.0
    rewards: RewardStats = RewardStats()
    late: bool = False  # whether the run had begun before these statistics did

    @classmethod
    def first(cls, envs: int, policy: Policy) -> Self:
        return cls(Lengths(np.zeros(envs, np.int64)), np.zeros(policy.architecture.observations.features))

    def after(self, band: Band | None, reward: Any, terminated: Any, over: Any) -> Self:
        """With a segment of [steps, environments] taken into account. `band` is the learner's."""
        sound = abs(reward) < LARGEST
        lengths = self.lengths.after(over, terminated & sound)
        if not sound.any():
            return self._replace(lengths=lengths)
        units = self._replace(lengths=lengths, rewards=self.rewards.after(reward[sound].astype(np.float64)))
        if band is None or (self.late and units.rewards.seen < _ENOUGH):
            return units
        if not self.late and self.rewards.seen < _YOUNG:
            return units._chosen(band, (0.0, 1.0), self.conversion)
        return units._chosen(
            Band(band.least / _SLACK, band.most * _SLACK, band.offset * _SLACK), self.conversion
        )

    def anchored(self, band: Band | None, segment: Transitions, policy: Policy) -> Self:
        """As `after`, for samples that are still float64, and will be `narrowed`."""
        units = self.after(band, segment.reward, segment.terminated, segment.terminated | segment.truncated)
        if self.late or self.rewards.seen or not units.rewards.seen:
            return units
        if policy.architecture.normalize and segment.observation.dtype == np.float64:
            seen = segment.observation[abs(segment.reward) < LARGEST]
            units = units._replace(origin=np.where(abs(seen[0]) > _FAR * np.ptp(seen, axis=0), seen[0], 0))
        return units._replace(base=units.rewards.mean) if units.converts else units

    def narrowed(self, segment: Transitions) -> Transitions:
        """Samples as they are kept: with nothing left in them that float32 would lose."""
        if self.origin.any():
            seen, following = (
                (x - self.origin).astype(np.float32) for x in (segment.observation, segment.next_observation)
            )
            segment = segment._replace(observation=seen, next_observation=following)
        return segment._replace(reward=segment.reward - np.float64(self.base)) if self.base else segment

    def restarted(self, abandoned: NDArray[np.bool_]) -> Self:
        return self._replace(lengths=self.lengths._replace(ages=np.where(abandoned, 0, self.lengths.ages)))

    @property
    def conversion(self) -> tuple[float, float]:
        return self.shift, self.unit

    @property
    def converts(self) -> bool:
        return self.conversion != (0, 1)

    def row(self) -> Row:
        return {"reward_shift": self.shift, "reward_unit": self.unit} if self.converts else {}

    def _chosen(self, band: Band, *preferred: tuple[float, float]) -> Self:
        """With the first of these conversions that makes the rewards ordinary, or else with a new one."""
        rewards, width = self.rewards, self.rewards.high - self.rewards.low
        # Only their differences matter if every episode is as long, and otherwise their size does too.
        free = width > 0 and not self.lengths.vary

        def is_centred(shift: float) -> bool:
            return abs(rewards.mean - shift) <= band.offset * width if free else not shift

        def extent(shift: float) -> float:
            return width if free else rewards.peak(shift)

        for shift, unit in preferred:
            if (
                is_centred(shift)
                and band.least * unit <= extent(shift)
                and rewards.size(shift) <= band.most * unit
            ):
                return self._replace(shift=shift, unit=unit)
        shift = rewards.mean if free and abs(rewards.mean) > width else 0.0
        # Rare rewards have a small mean square, and would become huge if it alone were the unit.
        unit = max(rewards.size(shift), extent(shift) / 10)
        return self._replace(shift=shift, unit=unit) if unit > np.finfo(np.float32).tiny else self

    def arrays(self) -> Arrays:
        if self.late and not self.rewards.seen:
            return {}
        fields = self._asdict()
        fields |= fields.pop("lengths")._asdict() | fields.pop("rewards")._asdict()
        return {_PREFIX + name: np.asarray(x) for name, x in fields.items()}

    def restored(self, arrays: Arrays) -> Self:
        """A checkpoint that has no units holds samples as the task gave them."""
        saved = {key.removeprefix(_PREFIX): x for key, x in arrays.items() if key.startswith(_PREFIX)}
        if not saved:
            return self._replace(late=bool(arrays["step"]))
        fields: dict[str, Any] = {name: x if x.ndim else x.item() for name, x in saved.items()}
        lengths = Lengths(*map(fields.pop, Lengths._fields))
        rewards = RewardStats(*map(fields.pop, RewardStats._fields))
        return type(self)(lengths, rewards=rewards, **fields)
