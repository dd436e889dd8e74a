"""A JAX environment of your own: a puck that must fly to the origin and stay there, in a gusty wind.

Train it with `covey train task.name=examples/hover.py:Hover budget.steps=40`.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

import covey


@dataclass
class Hover(covey.JaxEnv):
    observation_space = Box(-jnp.inf, jnp.inf, (4,))
    action_space = Box(-1, 1, (2,))
    max_episode_steps = 100

    wind: float = 0.3  # task.args.wind

    def reset(self, key):
        key, start = jax.random.split(key)
        return jax.random.uniform(start, (2,), minval=-1, maxval=1), jnp.zeros(2), key

    def observe(self, state):
        position, velocity, _ = state
        return jnp.concatenate([position, velocity])

    def step(self, state, action):
        position, velocity, key = state
        key, gust = jax.random.split(key)
        velocity += 0.1 * (action + self.wind * jax.random.normal(gust, (2,)))
        position += 0.1 * velocity
        distance = jnp.linalg.norm(position)
        reward = {"near": jnp.exp(-2 * distance), "fuel": -0.05 * (action**2).sum()}
        return (position, velocity, key), reward, distance > 3
