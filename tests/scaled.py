"""One small task in any units. Covey sees `unit * (x + offset)` of each observation, action and reward x."""

import gymnasium
import numpy as np
from gymnasium import spaces

import covey

PLAIN = [1.0, 0.0]  # a unit and an offset
LENGTH = 8


def converted(x, unit, offset):
    return unit * (x + offset)


def best_action(seen):
    return 0.2 + 0.35 * (seen[0] + seen[1])


class Scaled(gymnasium.Env):
    """Two features are drawn from [-1, 1] at each step, and the best action follows both. A third is idle."""

    def __init__(self, first=PLAIN, second=PLAIN, action=PLAIN, reward=PLAIN, idle=0.0, declared="float64"):
        self.features = np.array([first, second, [1.0, 1.0]]).T
        self.action, self.reward, self.widths = action, reward, np.array([1.0, 1.0, idle])
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.dtype(declared))
        self.action_space = spaces.Box(converted(-1, *action), converted(1, *action), (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self.observe(), {}

    def observe(self):
        self.seen = self.np_random.uniform(-1, 1, 3) * self.widths
        return converted(self.seen, *self.features)

    def error(self, seen, action):
        return (action[0] / self.action[0] - self.action[1] - best_action(seen)) ** 2

    def step(self, action):
        self.elapsed += 1
        reward = converted(-self.error(self.seen, action), *self.reward)
        return self.observe(), reward, False, self.elapsed == LENGTH, {}


class ScaledOnDevice(covey.JaxEnv):
    max_episode_steps = LENGTH

    def __init__(self, **units):
        self.twin = Scaled(**units)
        self.observation_space, self.action_space = self.twin.observation_space, self.twin.action_space

    def reset(self, key):
        import jax  # here, so that the host's workers do not wait for it

        key, draw = jax.random.split(key)
        return key, jax.random.uniform(draw, (3,), minval=-1) * self.twin.widths

    def observe(self, state):
        return converted(state[1], *self.twin.features)

    def step(self, state, action):
        return self.reset(state[0]), converted(-self.twin.error(state[1], action), *self.twin.reward), False
