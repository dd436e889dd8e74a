"""What a task asks of whatever plays its episodes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from covey.control.envs.batched import EnvInfo
from covey.control.policy.distributions import Exploration
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Episodes

Weights = Callable[[NDArray[np.int64]], NDArray[np.float32]]  # of some of the episodes, by their rows


class PopulationEvaluator(Protocol):
    def __call__(
        self,
        policy: Policy,
        weights: NDArray[np.float32],
        starts: NDArray[np.int64],
        record: Exploration | None = None,
    ) -> Episodes:
        """Each row of `weights` plays from each start. With `record` it acts by that, and keeps its steps."""


class RolloutBackend(Protocol):
    """A `Pool` of workers on the host, or a `DevicePlayer`."""

    description: EnvInfo
    files: list[Path]
    survival_bonus: float
    at_once: int  # the most episodes in play

    def play(
        self,
        policy: Policy,
        seeds: NDArray[np.int64],
        weights: Weights | None = None,
        observe: bool = False,
    ) -> Episodes: ...

    def contest(
        self, policy: Policy, members: int, episodes: int, observe: bool, record: Exploration | None = None
    ) -> PopulationEvaluator:
        """For members that are given as weights. On a device it is compiled now, for arguments like these."""

    def sample(self, count: int, seed: int) -> NDArray[Any]:
        """Features [count, features] of observations under random actions."""

    def close(self) -> None: ...
