"""Environments with long episodes, whose rewards come early, late, or both."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Steady(gymnasium.Env):
    """Each step pays for an action near 0.5, so any part of an episode ranks policies as the whole does."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=200, delayed=False):
        self.length, self.delayed = length, delayed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed, self.owed = 0, 0.0
        return np.ones(1), {}

    def step(self, action):
        self.elapsed += 1
        self.owed += self.reward(float(action[0]))
        over, paid = self.is_over(float(action[0])), 0.0
        if over or not self.delayed:
            paid, self.owed = self.owed, 0.0
        return np.array([1 + self.delayed * self.elapsed / 100]), paid, over, False, {}

    def reward(self, action):
        return -((action - 0.5) ** 2)

    def is_over(self, action):
        return self.elapsed == self.length


class Marshmallow(Steady):
    """The first 150 steps pay for the opposite of what the last 50 pay far more for."""

    def reward(self, action):
        return -action if self.elapsed <= 150 else 10 * action


class Endurance(Steady):
    """Each step earns 1, and a larger action makes the episode last longer."""

    def reward(self, action):
        return 1.0

    def is_over(self, action):
        return self.elapsed >= 10 + 190 * action


class Decoy(Steady):
    """One step. The slope at 0 leads to a low hill, and a higher one lies far off on the other side."""

    def __init__(self):
        super().__init__(length=1)

    def reward(self, action):
        return 2.0 if action < -0.99 else min(1 - abs(action - 0.5), 0.98)


class Lunge(Steady):
    """A positive action pays well for 20 steps and then no more. A negative one pays a little for ever."""

    def reward(self, action):
        return action * (self.elapsed <= 20) if action > 0 else -action / 4


class Cliff(Steady):
    """The best action is at the edge of a cliff, over which some members always fall."""

    def reward(self, action):
        return -10.0 if action > 0.5 else action - 0.5
