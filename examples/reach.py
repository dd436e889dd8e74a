"""A Gymnasium environment of your own: steer a point to a goal.

Train it with `covey train task.name=examples/reach.py:Reach budget.steps=40`.
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Reach(gymnasium.Env):
    def __init__(self, steps=30):
        self.steps = steps
        plane = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = spaces.Dict({"goal": plane, "position": plane})
        self.action_space = spaces.Box(-0.2, 0.2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # draw from self.np_random, so that the seed decides the episode
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self.elapsed = 0
        return {"goal": self.goal, "position": self.position}, {}

    def step(self, action):
        self.position = self.position + action
        self.elapsed += 1
        reward = -np.linalg.norm(self.goal - self.position)
        return {"goal": self.goal, "position": self.position}, reward, False, self.elapsed == self.steps, {}
