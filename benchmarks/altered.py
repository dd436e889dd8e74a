"""Environments with one thing changed, which benchmarks name as `altered.py:Name`."""

import gymnasium

from covey.control.jax_envs.classic import CartPole


class EndlessCartPole(CartPole):
    """Every episode runs to the time limit, and only the steps before the fall are paid."""

    def reset(self, key):
        return super().reset(key), False

    def observe(self, state):
        return super().observe(state[0])

    def step(self, state, action):
        physics, reward, fallen = super().step(state[0], action)
        return (physics, state[1] | fallen), reward * ~state[1], False


class Delayed(gymnasium.Wrapper):
    """A Gymnasium task that pays its whole reward at the last step."""

    def __init__(self, name, max_episode_steps, **args):
        super().__init__(gymnasium.make(name, max_episode_steps=max_episode_steps, **args))
        self.owed = 0.0

    def reset(self, **options):
        self.owed = 0.0
        return self.env.reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.owed += reward
        return observation, self.owed if terminated or truncated else 0.0, terminated, truncated, info
