"""Gymnasium's classic control tasks in JAX. Each dataclass field is the argument of that name there.

A state is a tuple of scalars, so that over a batch of episodes each is one contiguous vector.
"""

from dataclasses import dataclass
from math import inf, pi, radians
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from covey.control.envs.jax_env import JaxEnv

State = tuple[Any, ...]


def _within(*limits: float) -> Box:
    high = np.array(limits, np.float32)
    return Box(-high, high)


def _draw(key: Any, *limits: float) -> State:
    return tuple(jax.random.uniform(key, (len(limits),), jnp.float32, -1, 1) * np.array(limits, np.float32))


def _wrap(angle: Any) -> Any:
    return angle - 2 * pi * jnp.floor(angle / (2 * pi) + 0.5)


@dataclass
class CartPole(JaxEnv):
    """Barto, Sutton and Anderson (1983), without friction, by Euler steps."""

    sutton_barto_reward: bool = False

    observation_space = _within(4.8, inf, radians(24), inf)
    action_space = Discrete(2)
    max_episode_steps = 500

    def reset(self, key: Any) -> State:
        return _draw(key, 0.05, 0.05, 0.05, 0.05)

    def observe(self, state: State) -> Any:
        return jnp.stack(state)

    def step(self, state: State, action: Any) -> tuple[State, Any, Any]:
        x, speed, angle, spin = state
        mass, pole, half_length, gravity, dt = 1.1, 0.1, 0.5, 9.8, 0.02
        lever = pole * half_length / mass
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        drive = jnp.where(action == 1, 10 / mass, -10 / mass) + lever * spin * spin * sin
        turning = (gravity * sin - drive * cos) / (4 / 3 * half_length - lever * cos * cos)
        x, angle = x + dt * speed, angle + dt * spin
        speed, spin = speed + dt * (drive - lever * turning * cos), spin + dt * turning
        fallen = (abs(x) > 2.4) | (abs(angle) > radians(12))
        reward = jnp.where(fallen, -1.0, 0.0) if self.sutton_barto_reward else 1.0
        return (x, speed, angle, spin), reward, fallen


@dataclass
class Pendulum(JaxEnv):
    """A uniform rod of unit mass and length, upright at angle 0."""

    g: float = 10.0

    observation_space = _within(1, 1, 8)
    action_space = _within(2)
    max_episode_steps = 200

    def reset(self, key: Any) -> State:
        return _draw(key, pi, 1)

    def observe(self, state: State) -> Any:
        angle, spin = state
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin])

    def step(self, state: State, action: Any) -> tuple[State, Any, Any]:
        angle, spin = state
        torque, dt = jnp.clip(action[0], -2, 2), 0.05
        cost = angle * angle + 0.1 * spin * spin + 0.001 * torque * torque
        spin = jnp.clip(spin + dt * (1.5 * self.g * jnp.sin(angle) + 3 * torque), -8, 8)
        # The angle is wrapped in the state and not just in the cost, because float32 would blur an angle of
        # many turns.
        return (_wrap(angle + dt * spin), spin), -cost, False


@dataclass
class Acrobot(JaxEnv):
    """Sutton and Barto's two links, of unit mass, length and inertia, by one Runge-Kutta step."""

    observation_space = _within(1, 1, 1, 1, 4 * pi, 9 * pi)
    action_space = Discrete(3)
    max_episode_steps = 500

    def reset(self, key: Any) -> State:
        return _draw(key, 0.1, 0.1, 0.1, 0.1)

    def observe(self, state: State) -> Any:
        shoulder, elbow, *spins = state
        return jnp.stack([jnp.cos(shoulder), jnp.sin(shoulder), jnp.cos(elbow), jnp.sin(elbow), *spins])

    def step(self, state: State, action: Any) -> tuple[State, Any, Any]:
        torque, dt = (action - 1).astype(jnp.float32), 0.2
        slopes = [self._rates(state, torque)]
        for ahead in (dt / 2, dt / 2, dt):
            trial = tuple(value + ahead * rate for value, rate in zip(state, slopes[-1], strict=True))
            slopes.append(self._rates(trial, torque))
        shoulder, elbow, swing, bend = (
            value + dt / 6 * (a + 2 * (b + c) + d) for value, a, b, c, d in zip(state, *slopes, strict=True)
        )
        shoulder, elbow = _wrap(shoulder), _wrap(elbow)
        raised = jnp.cos(shoulder) + jnp.cos(shoulder + elbow) < -1
        state = shoulder, elbow, jnp.clip(swing, -4 * pi, 4 * pi), jnp.clip(bend, -9 * pi, 9 * pi)
        return state, jnp.where(raised, 0.0, -1.0), raised

    @staticmethod
    def _rates(state: State, torque: Any) -> State:
        """Solves [[a, b], [b, c]] x accelerations = the net torques at the two joints."""
        shoulder, elbow, swing, bend = state
        gravity, sin, cos = 9.8, jnp.sin(elbow), jnp.cos(elbow)
        a, b, c = 3.5 + cos, 1.25 + 0.5 * cos, 1.25
        forearm = 0.5 * gravity * jnp.sin(shoulder + elbow)
        upper = sin * bend * (0.5 * bend + swing) - 1.5 * gravity * jnp.sin(shoulder) - forearm
        lower = torque - 0.5 * sin * swing * swing - forearm
        inverse = 1 / (a * c - b * b)
        return swing, bend, (c * upper - b * lower) * inverse, (a * lower - b * upper) * inverse


@dataclass
class _Valley(JaxEnv):
    """Moore's (1990) car, too weak to climb the hill without a run-up."""

    goal_velocity: float = 0.0

    observation_space = Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32))

    def reset(self, key: Any) -> State:
        return jax.random.uniform(key, (), jnp.float32, -0.6, -0.4), jnp.float32(0)

    def observe(self, state: State) -> Any:
        return jnp.stack(state)

    def _drive(self, state: State, push: Any, goal: float) -> tuple[State, Any]:
        x, speed = state
        speed = jnp.clip(speed + (push - 0.0025 * jnp.cos(3 * x)), -0.07, 0.07)
        x = jnp.clip(x + speed, -1.2, 0.6)
        speed = jnp.where(x <= -1.2, jnp.maximum(speed, 0), speed)  # only the left wall stops the car
        return (x, speed), (x >= goal) & (speed >= self.goal_velocity)


@dataclass
class MountainCar(_Valley):
    action_space = Discrete(3)
    max_episode_steps = 200

    def step(self, state: State, action: Any) -> tuple[State, Any, Any]:
        state, arrived = self._drive(state, 0.001 * (action - 1).astype(jnp.float32), goal=0.5)
        return state, -1.0, arrived


@dataclass
class MountainCarContinuous(_Valley):
    action_space = _within(1)
    max_episode_steps = 999

    def step(self, state: State, action: Any) -> tuple[State, Any, Any]:
        state, arrived = self._drive(state, 0.0015 * jnp.clip(action[0], -1, 1), goal=0.45)
        return state, jnp.where(arrived, 100.0, 0.0) - 0.1 * action[0] ** 2, arrived


CLASSIC: dict[str, type[JaxEnv]] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
