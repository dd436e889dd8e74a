"""A user's environment, network, strategy and reward."""

import gymnasium
import jax.numpy as jnp
import numpy as np

import covey


class Drift(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.left = self.np_random.normal(size=1), 5
        return self.x, {}

    def step(self, action):
        self.x, self.left = self.x + action / 2, self.left - 1
        return self.x, -float(self.x[0] ** 2), False, not self.left, {}


class Net:
    def __init__(self, inputs, outputs):
        self.shape = inputs, outputs

    def init(self, rng):
        return {"w": rng.normal(0, 0.1, self.shape)}

    def __call__(self, weights, x):
        return x.__array_namespace__().sin(x @ weights["w"])


class Greedy(covey.Strategy):
    def member(self, state, member_id):
        return state.mean + self.sigma * self.noise(state, member_id)

    def update(self, state, fitness):
        return state._replace(mean=self.member(state, jnp.argmax(fitness)))


def early(completions, **columns):
    return [sum(letter in "abcdefghijklm" for letter in text) / 6 for text in completions]
