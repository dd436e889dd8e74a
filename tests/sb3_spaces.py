"""A task with a choice of spaces, for which control/policy/sb3_models holds models."""

import copy

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

SPACES = {
    "box": Box(np.float32([-1, 0.5]), np.float32([3, 2])),
    "open": Box(-np.inf, np.inf, (2, 2)),
    "double": Box(-np.inf, np.inf, (3,), np.float64),
    "discrete": Discrete(4),
    "multi": MultiDiscrete([3, 2]),
    "binary": MultiBinary(3),
    "dict": Dict([("z", Box(2, 5, (2,))), ("m", Discrete(3)), ("a", Box(-9, 0, (1,)))]),
    "image": Box(0, 255, (1, 5, 5), np.uint8),
}


class Spaces(gymnasium.Env):
    """Observations are random, and the reward grows with the action."""

    def __init__(self, observations, actions, masked=False):
        self.observation_space, self.action_space = (
            copy.deepcopy(SPACES[x]) for x in (observations, actions)
        )
        if masked:
            self.action_masks = lambda: np.array([True, False, True, True])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self._observation(), {}

    def step(self, action):
        self.steps += 1
        return self._observation(), self.steps * float(np.sum(action)), False, self.steps == 10, {}

    def _observation(self):
        sample = self.observation_space.sample()
        return 3 * sample + 4 if self.observation_space in (SPACES["open"], SPACES["double"]) else sample
