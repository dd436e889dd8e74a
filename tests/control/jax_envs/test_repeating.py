"""Device environments that are not a function of their key, and the cache of compiled programs."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import covey
from covey import UsageError
from covey.control.device import cache
from covey.control.jax_envs.registry import open_environment
from covey.recipe.settings import EnvironmentSettings
from runs import TOYS


class Drift(covey.JaxEnv):
    observation_space = spaces.Box(-1, 1, ())
    action_space = spaces.Discrete(2)

    def __init__(self, quirk, goals):
        self.quirk, self.goal, self.traces = quirk, goals.pop(), 0
        self.wind = np.random.default_rng(None if quirk == "constructor" else 0).normal(size=2)

    def reset(self, key):
        return jax.random.normal(key)

    def observe(self, state):
        return state

    def step(self, state, action):
        self.traces += 1
        gust = jnp.asarray(self.wind)[action] / self.max_episode_steps
        if self.quirk == "rare":
            gust += jnp.where(state > 100, np.random.normal(), 0)
        if self.quirk == "remembers":
            gust += self.traces
        if self.quirk.endswith("callback"):
            draw = np.sin if self.quirk == "pure callback" else lambda _: np.float32(np.random.normal())
            gust += jax.pure_callback(draw, jax.ShapeDtypeStruct((), np.float32), state)
        return state + gust, -abs(state - self.goal), False


def drift(quirk):
    args = {"quirk": quirk, "goals": [1.0, 2.0], "max_episode_steps": 5}
    return EnvironmentSettings(name=f"{__file__}:Drift", args=args)


@pytest.mark.parametrize("quirk", ["", "pure callback"])
def test_an_honest_environment_passes_and_may_change_its_arguments(quirk):
    assert open_environment(task := drift(quirk))[0].goal == 2.0
    assert task.args["goals"] == [1.0, 2.0]


@pytest.mark.parametrize("quirk", ["constructor", "rare", "remembers", "callback"])
def test_an_environment_that_draws_or_remembers_is_refused(quirk):
    with pytest.raises(UsageError, match="not decided by its key and actions"):
        open_environment(drift(quirk))


@pytest.mark.parametrize("quirk", ["numpy", "remembers", "constructor"])
def test_so_is_such_a_robot_on_mjx(quirk):
    name = f"mjx:{TOYS.with_name('fickle.py')}:Pusher"
    with pytest.raises(UsageError, match="not decided by its seed and actions"):
        open_environment(EnvironmentSettings(name=name, args={"quirk": quirk}))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(cache, "_LEAST_SECONDS", 0.0)
    own = jax.config.jax_compilation_cache_dir, jax.config.jax_persistent_cache_min_compile_time_secs
    cache._configure(None, own[1])
    yield tmp_path / "jax"
    cache._configure(*own)


def scaled(factor):
    return cache.cached(lambda: jax.jit(lambda x: x * factor).lower(1.0).compile())(2.0)


def test_the_cache_drops_its_oldest_entries_to_stay_within_its_bound(folder, monkeypatch):
    scaled(3.0)
    (first,) = folder.iterdir()
    os.utime(first, (0, 0))
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * first.stat().st_size)
    assert [scaled(factor) for factor in (4.0, 5.0, 6.0)] == [8, 10, 12]
    assert len(list(folder.iterdir())) == 2 and not first.exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kept", [0, 100])
def test_a_truncated_entry_is_replaced(folder, kept):
    scaled(3.0)
    (entry,) = map(Path, folder.iterdir())
    os.truncate(entry, kept)
    assert scaled(3.0) == 6
    written = entry.stat()
    assert written.st_size > 100
    assert scaled(3.0) == 6 and entry.stat().st_mtime_ns == written.st_mtime_ns
