"""A user's environment that is seen as an image."""

import gymnasium
import numpy as np


class Bar(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (6, 6), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.column, self.screen = self.np_random.integers(6), np.zeros((6, 6), np.uint8)
        self.screen[:, self.column] = 255
        return self.screen, {}

    def step(self, action):
        return self.screen, -abs(float(action[0]) - self.column / 6), True, False, {}
