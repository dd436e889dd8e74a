"""The one interface to environments: a batch of slots, each of which holds an episode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from covey.control.envs.spaces import Space

Ids = NDArray[np.int32]  # slots, in rising order. Never changed in place, so it can be cached by identity.

# Called before each call into the environment, with its slot, so that a hang or a crash can be blamed.
Heartbeat = Callable[[int], None]
WHOLE_BATCH = -1


class IsJaxEnv(Exception):
    """The user's class is a JAX environment, which runs compiled and not in slots."""


class StepResult(NamedTuple):
    """One row for each slot that was named. No slot resets by itself, so a final observation is seen."""

    features: NDArray[Any]  # [n, features]: float64, or uint8 for pixels
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    errors: dict[int, str]  # by slot. Those slots are terminated, and their rewards mean nothing.

    @classmethod
    def blank(cls, n: int, features: int, dtype: Any = None) -> "StepResult":
        return cls(np.zeros((n, features), dtype), np.zeros(n, bool), np.zeros(n, bool), {})


class RewardBatch(NamedTuple):
    """One entry for each step of each slot, in the order in which they were taken."""

    ids: Ids
    reward: NDArray[np.float64]
    parts: NDArray[np.float64]  # [parts, entries]


@dataclass(frozen=True)
class EnvInfo:
    observations: Space
    actions: Space
    threaded: bool = False  # whether one process can use several cores
    parts: tuple[str, ...] = ()
    survival_bonus: float = 0.0
    imposed_limit: int | None = None  # a time limit that is Covey's, because the environment has none
    fixed_length: bool = False  # whether every episode is known to run to the time limit
    double: bool = False  # whether float32 may lose digits of an observation
    accepted_actions: Space | None = None  # wider than `actions` if the environment clips them itself
    nondeterministic: bool = False  # whether the environment says that its episodes cannot be repeated


class BatchedEnv(Protocol):
    description: EnvInfo

    def reset(self, ids: Ids, seeds: NDArray[np.int64]) -> StepResult: ...

    def step(self, ids: Ids, actions: NDArray[Any]) -> StepResult: ...

    def rewards(self) -> RewardBatch:
        """Those of the steps since the last call, of which there must be one. Collect them before a reset.

        Acting does not need them, and in bulk they cost a fraction of what they do step by step.
        """

    def close(self) -> None: ...


class EpisodeError(Exception):
    """What the environment did, as the end of a sentence that starts "The environment"."""
