"""`covey.JaxEnv`: an environment as pure JAX functions."""

from abc import ABC, abstractmethod
from typing import Any


class JaxEnv(ABC):
    """The base class of an environment that runs on a device.

    A subclass describes one episode, and Covey vectorises and compiles it. `task.args` goes to the
    constructor. The state is any pytree of arrays whose shapes and types never change. To draw random numbers
    in `step`, keep a key in the state.

    >>> import covey, gymnasium, jax
    >>> class Reach(covey.JaxEnv):
    ...     observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    ...     def reset(self, key):
    ...         return jax.random.uniform(key, (1,), minval=-1)
    ...     def observe(self, state):
    ...         return state
    ...     def step(self, state, action):
    ...         return state, -abs(action - state)[0], True
    >>> state = Reach().reset(jax.random.key(0))
    >>> bool(Reach().step(state, action=state)[1] == 0)
    True
    """

    observation_space: Any
    """The `gymnasium.spaces` space of the observations."""
    action_space: Any
    """The `gymnasium.spaces` space of the actions."""
    max_episode_steps: int = 1000
    survival_bonus: float = 0.0
    """The reward for each step of survival, which ES subtracts so that it does not learn to stand still."""

    @abstractmethod
    def reset(self, key: Any) -> Any:
        """Return the first state, given a `jax.random` key."""

    @abstractmethod
    def observe(self, state: Any) -> Any:
        """Return the observation of a state."""

    @abstractmethod
    def step(self, state: Any, action: Any) -> tuple[Any, Any, Any]:
        """Return the next state, the reward, and whether the episode has ended. Covey applies the time limit.

        The reward is a number or a dict of named parts. Covey sums the parts, and logs each one.
        """

    def render(self, state: Any) -> Any:
        """Return a [height, width, 3] array of bytes for `covey watch`. This method is not compiled."""
        raise NotImplementedError
