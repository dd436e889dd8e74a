"""`covey.JaxEnv`: an environment as pure JAX functions."""

from abc import ABC, abstractmethod
from typing import Any


class JaxEnv(ABC):
    """One episode, which Covey vectorises and compiles. `task.args` goes to the constructor.

    The state is any pytree of arrays whose shapes and types never change. To draw random numbers in `step`,
    keep a key in it.
    """

    observation_space: Any
    """A `gymnasium.spaces` space."""
    action_space: Any
    """Likewise."""
    max_episode_steps: int = 1000
    survival_bonus: float = 0.0
    """Reward for each step of merely staying up, which ES discounts so as not to learn to stand still."""

    @abstractmethod
    def reset(self, key: Any) -> Any:
        """The first state, from a `jax.random` key."""

    @abstractmethod
    def observe(self, state: Any) -> Any:
        """The observation."""

    @abstractmethod
    def step(self, state: Any, action: Any) -> tuple[Any, Any, Any]:
        """The next state, the reward, and whether the episode has ended. The time limit is not its concern.

        The reward is a number, or a dict of named parts, which are summed and each logged.
        """

    def render(self, state: Any) -> Any:
        """For `covey watch`, a [height, width, 3] array of bytes. It is not compiled."""
        raise NotImplementedError
