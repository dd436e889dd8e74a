"""The results of playing: whole episodes for ES, and segments of steps for RL."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey.control.policy.normalizer import Moments

# The update squares rewards and observations, so past this they count as not finite.
HUGE = 1e100
LARGEST = 1e18  # an observation or reward past this counts as not finite: its square is no float32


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
        sound = (abs(reward) < HUGE) & (m2 < HUGE).all(axis=1)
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


class Transitions(NamedTuple):
    """Arrays with the same leading axes: [steps, environments] as collected, or [batch] as sampled."""

    observation: Any  # flat features
    action: Any  # in the learner's units
    reward: Any
    terminated: Any  # the episode is over, and nothing more could have been earned
    truncated: Any  # it was cut short, and its next observation still has a value
    next_observation: Any  # from before any reset


class Segment(NamedTuple):
    """A step that failed has a reward of NaN."""

    transitions: Transitions
    parts: Any  # [steps, environments, parts]
