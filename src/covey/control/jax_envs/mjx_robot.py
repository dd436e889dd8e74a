"""A `Robot` as a `JaxEnv`: its own functions, given JAX arrays in batches of one."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from covey.control import repeatability
from covey.control.envs.jax_env import JaxEnv
from covey.control.envs.raycast import Camera
from covey.control.envs.robot import Robot, defines, xml_path
from covey.control.envs.robot_batch import RobotBatch
from covey.control.envs.robot_data import Data
from covey.control.envs.step_random import Size
from covey.control.envs.view import DEFAULT_VIEW, View
from covey.control.jax_envs.mjx_physics import Fields, Physics, unsupported
from covey.errors import UsageError

# A state holds MuJoCo's fields and, if the robot has state or draws of its own, an `_Episode` under this key.
_OWN = "episode"


class _Episode(NamedTuple):
    state: Fields  # the robot's own, as a batch of one
    key: Any  # for the draws of the next step
    progress: Any


def load(robot: object, make_copy: Callable[[], Robot] | None, warp_batch: int) -> tuple[JaxEnv, str | None]:
    """Return the robot as a `JaxEnv`, and its XML file."""
    if not isinstance(robot, Robot):
        raise UsageError(
            f'It makes a {type(robot).__name__}, and "mjx:" is for a covey.Robot. Remove it from task.name.'
        )
    return MjxRobot(robot, make_copy, warp_batch), xml_path(robot)


class JaxRandom:
    """The JAX version of `robot.Random`, which draws the same distributions from a key."""

    def __init__(self, key: Any, progress: Any = 1.0) -> None:
        self.key, self.progress = key, jnp.reshape(progress, (1,))

    def uniform(self, low: Any, high: Any, size: Size = None) -> Any:
        low, high = jnp.asarray(low), jnp.asarray(high)
        return low + (high - low) * self._draw(jax.random.uniform, size, low, high)

    def normal(self, mean: Any, std: Any, size: Size = None) -> Any:
        mean, std = jnp.asarray(mean), jnp.asarray(std)
        return mean + std * self._draw(jax.random.normal, size, mean, std)

    def _draw(self, distribution: Any, size: Size, *parameters: Any) -> Any:
        shape = np.broadcast_shapes(*(parameter.shape for parameter in parameters)) if size is None else size
        self.key, key = jax.random.split(self.key)
        return distribution(key, np.broadcast_shapes(shape))[None]


class MjxRobot(JaxEnv):
    def __init__(
        self, robot: Robot, make_copy: Callable[[], Robot] | None = None, warp_batch: int = 0
    ) -> None:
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
        self.curriculum_samples, self.dt, self.mujoco_model = robot.curriculum_samples, robot.dt, robot.model
        self.physics = Physics(robot.model, dict.fromkeys([*robot.fields, *sorted(envs.written)]), warp_batch)
        # These are jitted so that MJX, which takes seconds to trace, is traced only once.
        self._start = jax.jit(self.physics.start)
        self._advance = jax.jit(self._simulated)
        self._robot = robot
        robot.xp = jnp

    def reset(self, key: Any) -> Any:
        return self.reset_at(key, jnp.float32(1))

    def reset_at(self, key: Any, progress: Any) -> Any:
        robot, random = self._robot, cast(Any, JaxRandom(key, progress))
        state = self._start(dict(robot.reset(random)))
        if not (defines(robot, "first_state") or defines(robot, "next_state")):
            return state
        own = robot.first_state(self._data(state), random) if defines(robot, "first_state") else {}
        arrays = {name: jnp.array(x, jnp.result_type(x), ndmin=1) for name, x in own.items()}
        return state | {_OWN: _Episode(arrays, random.key, progress)}

    def observe(self, state: Fields) -> Any:
        return self._robot.observe(self._data(state))[0]

    def observe_critic(self, state: Fields) -> Any:
        has_more = defines(self._robot, "observe_critic")
        return self._robot.observe_critic(self._data(state))[0] if has_more else None

    def step(self, state: Fields, action: Any) -> tuple[Fields, Fields, Any]:
        try:
            later, diverged = self._advance(state, action)
        except NotImplementedError as error:
            raise unsupported(f"this model ({str(error).rstrip('.')})") from None
        if defines(self._robot, "next_state"):
            later = self._with_next_state(later, action)
        parts = self._robot.reward(self._data(state), self._data(later), action[None])
        reward = {name: jnp.where(diverged, jnp.nan, jnp.reshape(part, ())) for name, part in parts.items()}
        return later, reward, jnp.logical_or(diverged, self._robot.done(self._data(later))).reshape(())

    def figures(self, before: Fields, after: Fields, action: Any) -> Fields:
        if not defines(self._robot, "figures"):
            return {}
        named = self._robot.figures(self._data(before), self._data(after), action[None])
        return {name: jnp.reshape(x, ()) for name, x in named.items()}

    def painter(self, view: View = DEFAULT_VIEW) -> Callable[[Any], Any]:
        camera = Camera(self.mujoco_model, view)
        return lambda state: camera.picture(Data(**self.physics.pose(state)))

    def _simulated(self, state: Fields, action: Any) -> tuple[Fields, Any]:
        robot, own = self._robot, {key: x for key, x in state.items() if key == _OWN}

        def control(now: Fields) -> Any:
            return (
                robot.control(self._data(now | own), action[None])[0] if defines(robot, "control") else action
            )

        fields = {key: x for key, x in state.items() if key != _OWN}
        later, diverged = self.physics.advance(fields, control, robot.frame_skip)
        return later | own, diverged

    def _with_next_state(self, state: Fields, action: Any) -> Fields:
        own, key, progress = state[_OWN]
        random: Any = JaxRandom(key, progress)
        changes = self._robot.next_state(self._data(state), action[None], random)

        def changed(arrays: Fields) -> Fields:
            return {
                name: _like(changes[name], old) if name in changes else old for name, old in arrays.items()
            }

        return changed(state) | {_OWN: _Episode(changed(own), random.key, progress)}

    def _data(self, state: Fields) -> Data:
        return Data(**self.physics.read(state), **(state[_OWN].state if _OWN in state else {}))


def _like(value: Any, old: Any) -> Any:
    """The host has checked the shape, which may have one more axis of length 1, or be a single number's."""
    new = jnp.asarray(value, old.dtype)
    return new.reshape(old.shape) if new.size == old.size else jnp.broadcast_to(new, old.shape)
