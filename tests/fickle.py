"""Environments that remember, draw or change more than they should, and honest ones that look like them."""

import os
import random

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

import covey

MODULE_RNG = np.random.default_rng(0)
DRAWN_AT_IMPORT = np.random.uniform()


def entropy():
    return int.from_bytes(os.urandom(4)) / 2**32


class Walk(gymnasium.Env):
    """Stay near 50. `quirk` names where a gust comes from, or what else is unusual."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))
    shared_rng = np.random.RandomState(0)
    wind = 0.0

    def __init__(self, quirk="", length=7, goals=None):
        self.quirk, self.length, self.goal = quirk, length, goals.pop() if goals else 50.0
        self.rng, self.parts = np.random.default_rng(0), {"motors": [random.Random()]}
        self.offset = entropy() if quirk == "constructor" else 0.0
        self.nondeterministic = quirk == "declared"
        self.buffer, self.steps, self.cache = np.zeros(2), 0, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.quirk == "seedless" else seed)
        self.x, self.t = 50 + self.np_random.normal() + self.offset, 0
        Walk.wind = self.x - 50
        return self.observe(), {}

    def observe(self):
        self.buffer[:] = self.x, self.t
        return self.buffer if self.quirk == "buffer" else self.buffer.copy()

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.quirk == "edits":
            action *= 0.1
        else:
            action = action * 0.1
        self.x += float(action[0]) + self.gust()
        return self.observe(), -20 * abs(self.x - self.goal), False, self.t == self.length, {}

    def render(self):
        self.gust(), self.np_random.normal()
        return np.zeros((4, 4, 3), np.uint8)

    def gust(self):
        gusts = {
            "own": self.rng.normal,
            "all": lambda: self.rng.normal() + np.random.normal() + random.random() + self.np_random.normal(),
            "nested": self.parts["motors"][0].random,
            "class": self.shared_rng.normal,
            "module": MODULE_RNG.normal,
            "numpy": np.random.normal,
            "python": lambda: random.gauss(0, 1),
            "space": lambda: float(self.action_space.sample()[0]),
            "rare": lambda: np.random.uniform() if self.t == 150 else 0.0,
            "import": lambda: DRAWN_AT_IMPORT,
            "rounding": lambda: 1e-9 * entropy(),
            "cache": lambda: self.cache.setdefault(self.t, np.sin(self.t)),
            "entropy": entropy,
            "declared": entropy,
            "late entropy": lambda: entropy() if self.t == 150 else 0.0,
            "history": lambda: 0.01 * self.steps,
            "curriculum": lambda: float(self.steps > 1000),
            "global": lambda: Walk.wind,
        }
        return gusts.get(self.quirk, float)()


class Wide(Walk):
    observation_space = spaces.Box(-np.inf, np.inf, (100_000,))

    def observe(self):
        return np.full(100_000, self.x, np.float32)


class Centred(gymnasium.ObservationWrapper):
    """A normaliser that Covey does not know."""

    mean = 0.0

    def observation(self, observation):
        self.mean += 0.01 * (observation - self.mean)
        return observation - self.mean


def centred():
    return Centred(Walk())


def cleanrl():
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(Walk()))
    env = wrappers.NormalizeObservation(env)
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda x: np.clip(x, -10, 10))


class Pusher(covey.Robot):
    xml = "slider.xml"
    fields = ("qpos", "qvel", "ctrl")
    max_episode_steps = 6

    def __init__(self, quirk=""):
        self.quirk, self.calls, self.last, self.buffers = quirk, 0, None, {}
        self.goal = entropy() if quirk == "constructor" else 0.0

    def reset(self, random):
        if self.quirk == "goal":
            self.goal = random.uniform(0, 1)
        if self.quirk == "rare":
            np.random.uniform()
        return {"qpos": random.uniform(-1, 1, 1) + (np.random.uniform() if self.quirk == "numpy" else 0)}

    def observe(self, data):
        self.calls += 1
        if self.quirk == "buffer":
            self.buffers.setdefault(len(data.qpos), np.zeros_like(data.qpos))[:] = data.qpos
            return self.buffers[len(data.qpos)]
        return data.qpos - (data.qpos.mean(axis=0) if self.quirk == "batch" else 0)

    def reward(self, before, after, action):
        last = before.ctrl
        if self.quirk == "remembers":
            last = self.last if np.shape(self.last) == action.shape else action
            self.last = action
        jerk = abs(action - last)[:, 0]
        if self.quirk == "edits":
            action *= 0.1
            before.qpos *= 0
        return {"jerk": -jerk, "near": -abs(after.qpos[:, 0] - self.goal)}
