"""What a task asks of whatever plays its episodes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from covey.control.episodes import Episodes
from covey.control.policy import Policy
from covey.control.slots import Description

Weights = Callable[[NDArray[np.int64]], NDArray[np.float32]]  # of some of the episodes, by their rows


class Player(Protocol):
    """A `Pool` of workers on the host, or a `DevicePlayer`."""

    description: Description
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

    def sample(self, count: int, seed: int) -> NDArray[Any]:
        """Features [count, features] of observations under random actions."""

    def close(self) -> None: ...
