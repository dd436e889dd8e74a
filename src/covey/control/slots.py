"""The one interface to environments: a batch of slots, each of which holds an episode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from covey.control.spaces import Space

Ids = NDArray[np.int32]  # slots, in rising order

# Called before each call into the environment, with its slot, so that a hang or a crash can be blamed.
Pulse = Callable[[int], None]
WHOLE_BATCH = -1


class Outcome(NamedTuple):
    """One row for each slot that was named. No slot resets by itself, so a final observation is seen."""

    features: NDArray[np.float64]  # [n, features]
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    parts: NDArray[np.float64]  # [parts, n]: the reward's named parts
    errors: dict[int, str]  # by slot. Those slots are terminated, with a reward of NaN.

    @classmethod
    def blank(cls, n: int, features: int, parts: int = 0) -> "Outcome":
        flags = np.zeros((2, n), bool)
        return cls(np.zeros((n, features)), np.zeros(n), flags[0], flags[1], np.zeros((parts, n)), {})


@dataclass(frozen=True)
class Description:
    observations: Space
    actions: Space
    threaded: bool = False  # whether one process can use several cores
    parts: tuple[str, ...] = ()
    survival_bonus: float = 0.0
    imposed_limit: int | None = None  # a time limit that is Covey's, because the environment has none


class Slots(Protocol):
    description: Description

    def reset(self, ids: Ids, seeds: NDArray[np.int64]) -> Outcome: ...

    def step(self, ids: Ids, actions: NDArray[Any]) -> Outcome: ...

    def close(self) -> None: ...
