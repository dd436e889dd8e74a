"""A `Robot` as a `JaxEnv`: its own four functions, given JAX arrays in batches of one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from covey.control import repeatability
from covey.control.envs.jax_env import JaxEnv
from covey.control.envs.robot import Robot, xml_path
from covey.control.envs.robot_batch import Data, RobotBatch
from covey.control.jax_envs.mjx_physics import Fields, Physics, unsupported
from covey.errors import UsageError

Size = int | tuple[int, ...] | None


def load(robot: object, make_copy: Callable[[], Robot] | None) -> tuple[JaxEnv, str | None]:
    """Return the robot as a `JaxEnv`, and its XML file."""
    if not isinstance(robot, Robot):
        raise UsageError(
            f'It makes a {type(robot).__name__}, and "mjx:" is for a covey.Robot. Remove it from task.name.'
        )
    return MjxRobot(robot, make_copy), xml_path(robot)


class JaxRandom:
    """The JAX version of `robot.Random`, which draws the same distributions from a key."""

    def __init__(self, key: Any) -> None:
        self._key = key

    def uniform(self, low: Any, high: Any, size: Size = None) -> Any:
        low, high = jnp.asarray(low), jnp.asarray(high)
        return low + (high - low) * self._draw(jax.random.uniform, size, low, high)

    def normal(self, mean: Any, std: Any, size: Size = None) -> Any:
        mean, std = jnp.asarray(mean), jnp.asarray(std)
        return mean + std * self._draw(jax.random.normal, size, mean, std)

    def _draw(self, distribution: Any, size: Size, *parameters: Any) -> Any:
        shape = np.broadcast_shapes(*(parameter.shape for parameter in parameters)) if size is None else size
        self._key, key = jax.random.split(self._key)
        return distribution(key, np.broadcast_shapes(shape))[None]


class MjxRobot(JaxEnv):
    def __init__(self, robot: Robot, make_copy: Callable[[], Robot] | None = None) -> None:
        """If `make_copy` is given, it makes a second robot for a check of repeatability."""
        # The host path checks the robot and says what its spaces are, so a policy fits on both paths.
        envs = RobotBatch(robot, size=3, threads=1, heartbeat=lambda _: None)
        if make_copy:
            try:
                repeatability.check(envs, 2, lambda: RobotBatch(make_copy(), 1, 1, heartbeat=lambda _: None))
            except repeatability.Unrepeatable as error:
                raise UsageError(f"It {error}") from None
        envs.close()
        actions = envs.description.actions
        self.observation_space = Box(-np.inf, np.inf, envs.description.observations.shape)
        self.action_space = Box(np.array(actions.low, np.float32), np.array(actions.high, np.float32))
        self.max_episode_steps, self.survival_bonus = robot.max_episode_steps, robot.survival_bonus
        self.physics = Physics(robot.model, robot.fields)
        # These are jitted so that MJX, which takes seconds to trace, is traced only once.
        self._start = jax.jit(self.physics.start)
        self._advance = jax.jit(self.physics.advance, static_argnums=2)
        self._robot = robot
        robot.xp = jnp

    def reset(self, key: Any) -> Any:
        return self._start(dict(self._robot.reset(JaxRandom(key))))  # type: ignore[arg-type]

    def observe(self, state: Fields) -> Any:
        return self._robot.observe(self._data(state))[0]

    def step(self, state: Fields, action: Any) -> tuple[Fields, Fields, Any]:
        try:
            later, diverged = self._advance(state, action, self._robot.frame_skip)
        except NotImplementedError as error:
            raise unsupported(f"this model ({str(error).rstrip('.')})") from None
        parts = self._robot.reward(self._data(state), self._data(later), action[None])
        reward = {name: jnp.where(diverged, jnp.nan, jnp.reshape(part, ())) for name, part in parts.items()}
        return later, reward, jnp.logical_or(diverged, self._robot.done(self._data(later))).reshape(())

    def _data(self, state: Fields) -> Data:
        return Data(**self.physics.read(state))
