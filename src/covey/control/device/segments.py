"""Playing a fixed number of steps on the device. An episode that ends gives way to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from covey.control.device import episodes
from covey.control.envs.batched import EnvInfo
from covey.control.envs.jax_env import JaxEnv
from covey.control.policy.distributions import TINY, ActionNoise, Exploration
from covey.control.policy.network import Carry
from covey.control.policy.policy import Params, Policy
from covey.control.rollout.types import LARGEST, Segment, Transitions


class DeviceRolloutState(NamedTuple):
    """The episodes in progress."""

    states: Any
    age: Array
    carry: Carry[Array]


def first(env: JaxEnv, policy: Policy, envs: int, key: Array) -> DeviceRolloutState:
    states = jax.vmap(env.reset)(jax.random.split(key, envs))
    return DeviceRolloutState(states, jnp.zeros(envs, jnp.int32), policy.initial_carry(envs))


def collect(
    env: JaxEnv,
    description: EnvInfo,
    policy: Policy,
    params: Params,
    exploration: Exploration,
    underway: DeviceRolloutState,
    steps: int,
    key: Array,
) -> tuple[DeviceRolloutState, Segment]:
    space, envs, outputs = description.observations, len(underway.age), policy.head.outputs

    def advance(
        underway: DeviceRolloutState, now: tuple[ActionNoise, Array]
    ) -> tuple[DeviceRolloutState, Segment]:
        noise, reset_key = now
        seen = episodes.features(env, space, underway.states)
        action, carry, sample = policy.step(params, underway.carry, seen, (exploration, noise))
        states, reward, parts, terminated = episodes.step(env, description, underway.states, action)
        following, age = episodes.features(env, space, states), underway.age + 1
        sound = _sound(seen) & _sound(reward[:, None]) & (terminated | _sound(following))
        truncated = (age >= env.max_episode_steps) | (~sound & ~terminated)
        over = terminated | truncated

        def restart(old: DeviceRolloutState) -> DeviceRolloutState:
            def pick(fresh: Array, kept: Array) -> Array:
                return jnp.where(over.reshape(-1, *[1] * (kept.ndim - 1)), fresh, kept)

            restarted: DeviceRolloutState = jax.tree.map(pick, first(env, policy, envs, reset_key), old)
            return restarted

        seen, following = (x.astype(space.dtype) for x in (seen, following))
        transitions = Transitions(
            seen, sample, jnp.where(sound, reward, jnp.nan), terminated, truncated, following
        )
        # A robot's reset costs as much as a step, and few steps need one.
        underway = jax.lax.cond(over.any(), restart, lambda old: old, DeviceRolloutState(states, age, carry))
        return underway, Segment(transitions, parts)

    normal, uniform, resets = jax.random.split(key, 3)
    noise = ActionNoise(
        jax.random.normal(normal, (steps, envs, outputs), jnp.float32),
        jax.random.uniform(uniform, (steps, envs, outputs + 1), jnp.float32, TINY),
    )
    return jax.lax.scan(advance, underway, (noise, jax.random.split(resets, steps)))


def _sound(x: Array) -> Array:
    return (abs(x) < LARGEST).all(axis=1)
