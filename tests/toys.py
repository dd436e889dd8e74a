"""Small environments whose right answers are known."""

import ctypes
import multiprocessing
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from covey import seeds

CHECKED = seeds.training_seeds(0, 0, 8).tolist()  # the episodes that check an environment before training


class Bandit(gymnasium.Env):
    """The observation is constant, and the best action is 0.5."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=1, constant=None, pause=0.0):
        self.length, self.constant, self.pause = length, constant, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self.observe(), {}

    def step(self, action):
        time.sleep(self.pause)
        self.elapsed += 1
        reward = self.reward(action) if self.constant is None else self.constant
        return self.observe(), reward, self.elapsed == self.length, False, {}

    def observe(self):
        return np.ones(2)

    def reward(self, action):
        return -((float(action[0]) - 0.5) ** 2)


class Track(Bandit):
    """Random observations and episode lengths; the best action follows the observation."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.integers(3, 9)
        return result

    def observe(self):
        self.last = getattr(self, "now", None)
        self.now = self.np_random.normal([3.0, -1.0], [2.0, 0.5])
        return self.now

    def reward(self, action):
        return -((float(action[0]) - 0.2 * (self.now[0] - 3)) ** 2)


class Lottery(Bandit):
    """The reward is noise, which the least change of the action draws afresh."""

    def reward(self, action):
        return random.Random(f"{action[0]} {self.np_random.random()}").random()


class Ledge(Bandit):
    """The untrained policy earns the most that there is."""

    def reward(self, action):
        return 1.0 - float(abs(action[0]) > 0.1)


class Twofaced(Bandit):
    """Training rewards the opposite of what evaluation does."""

    def reset(self, *, seed=None, options=None):
        self.sign = 1 if seed >= 2**30 else -1
        return super().reset(seed=seed)

    def reward(self, action):
        return self.sign * float(action[0])


class Narrow(Bandit):
    """A hill of this width, with its top one width away."""

    def __init__(self, width):
        super().__init__()
        self.width = width

    def reward(self, action):
        return float(np.exp(-((float(action[0]) / self.width - 1) ** 2)))


class Painted(Bandit):
    """It gets redder by the step."""

    def render(self):
        return np.full((5, 7, 3), [20 * self.elapsed, 0, 0], np.uint8)


class Afterlife(Bandit):
    """Ends at its third step, and from then on emits 1e6."""

    def step(self, action):
        self.elapsed += 1
        over = self.elapsed >= 3
        return np.full(2, 1e6 if over else 1.0), 1e6 if self.elapsed > 3 else 1.0, over, False, {}


class Faulty(Bandit):
    """Goes wrong on any action above `above`, for as long as the file `switch` exists, if one is named."""

    def __init__(self, fault, above=0.05, switch=None):
        super().__init__(length=2)
        self.fault, self.above, self.switch = fault, above, switch

    def step(self, action):
        observation, reward, *rest = super().step(action)
        assert np.isfinite(action).all()
        if action[0] > self.above and (self.switch is None or Path(self.switch).exists()):
            if self.fault == "raise":
                raise ValueError("the \x1b[31mgripper jammed")
            if self.fault == "hang":
                ctypes.PyDLL(None).sleep(600)  # in C, holding the GIL
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "nan":
                reward = np.nan
            if self.fault == "blind":
                observation = np.full(2, np.nan)
        return observation, reward, *rest


class Patchy(Track):
    def reward(self, action):
        return np.nan if action[0] > 0.5 else 1.0


class CrashesOnce(Track):
    def step(self, action):
        if self.np_random_seed not in CHECKED and Path("armed").exists():
            Path("armed").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class KillsItsRayWorker(Track):
    """Once the file `armed` exists, and only once."""

    def step(self, action):
        with suppress(FileNotFoundError):
            Path("armed").unlink()
            os.kill(os.getppid(), signal.SIGKILL)
        return super().step(action)


class Survivor(Bandit):
    """Earns 0.1 a step, for a number of steps that depends on the action."""

    def step(self, action):
        self.elapsed += 1
        return self.observe(), 0.1, self.elapsed >= 20 + 50 * action[0], False, {}


class Unseeded(Bandit):
    def reset(self, *, seed=None, options=None):
        self.constant = np.random.random() + random.random()
        return super().reset()


class Limited(Bandit):
    def __init__(self, max_episode_steps=5):
        super().__init__(length=max_episode_steps)


class Simulator(Bandit):
    """Restarts a process of its own at each reset, and is slow to close."""

    def reset(self, *, seed=None, options=None):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join()
        return super().reset(seed=seed)

    def close(self):
        time.sleep(0.5)
        with open("closed", "a") as file:
            file.write("x")


class Chatty(Bandit):
    def step(self, action):
        print("hello from the environment")
        return super().step(action)


class Endless(Bandit):
    def step(self, action):
        return self.observe(), 1.0, False, False, {}


class OldApi(Bandit):
    def step(self, action):
        return self.observe(), 1.0, True, {}


OBSERVATIONS = {
    "scalar": spaces.Box(-1, 1, ()),
    "matrix": spaces.Box(-1, 1, (2, 3)),
    "pixels": spaces.Box(0, 255, (2, 2, 3), np.uint8),
    "discrete": spaces.Discrete(4, start=-1),
    "multidiscrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-2, 0]]),
    "binary": spaces.MultiBinary(3),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    "dict": spaces.Dict(
        {"z": spaces.Box(0, 1, (2, 2)), "a": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)])}
    ),
}
ACTIONS = {
    "scalar": spaces.Box(2, 6, ()),
    "matrix": spaces.Box(np.float32([[0, -3], [1, 10]]), np.float32([[1, 5], [1, 20]])),
    "open": spaces.Box(np.float32([-np.inf, 5, -np.inf, -3.4e38]), np.float32([np.inf, np.inf, -2, 3.4e38])),
    "double": spaces.Box(0.1, 0.7, (2,), np.float64),
    "integer": spaces.Box(-3, 8, (2,), np.int32),
    "discrete": spaces.Discrete(3, start=5),
    "multidiscrete": spaces.MultiDiscrete([[2, 5], [3, 1]], start=[[0, -2], [1, 0]]),
    "binary": spaces.MultiBinary([2, 2]),
}


class Shaped(Bandit):
    """Any pair of spaces. Larger actions earn more, and one outside its space raises."""

    def __init__(self, observations, actions):
        super().__init__(length=3)
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()

    def reward(self, action):
        assert self.action_space.contains(action), action
        return float(np.sum(action))


class Texty(Bandit):
    observation_space = spaces.Text(5)


gymnasium.register("Track-v0", entry_point=Track)
