"""An adapted sigma is limited where larger weights cost no reward."""

from pathlib import Path

import numpy as np
import pytest

from covey import RunError
from runs import faults, recipe, rows, train
from searches import members, start

ADAPTIVE = ["cma-es", "sep-cma-es", "cem", "snes", "pgpe"]
LIMIT = 10  # from a sigma of 0.1

DOUBLING = """
import jax.numpy as jnp

import covey


class Doubling(covey.Strategy):
    def init(self, mean, key):
        return super().init(mean, key)._replace(own=jnp.float32(self.sigma))

    def spread(self, state):
        return state.own

    def member(self, state, member_id):
        return state.mean + state.own * self.noise(state, member_id)

    def update(self, state, fitness):
        return state._replace(own=2 * state.own)
"""


@pytest.mark.parametrize("name", ADAPTIVE)
def test_sigma_stops_at_its_limit_and_can_come_back(name):
    search, sigmas = start(name, 5, mean=1.0), []
    for sign in [1] * 800 + [-1] * 100:  # the further from the mean the better, and then the nearer
        search = search.told(sign * np.linalg.norm(members(search) - search.mean, axis=1))
        sigmas.append(search.sigma)
    assert LIMIT / 3 < max(sigmas) <= LIMIT * 1.0001
    assert sigmas[-1] < max(sigmas) / 2


def test_on_a_device_it_stops_there_too_and_the_run_says_why():
    run = train(recipe("jax:Pendulum-v1", 40, "snes"), "run", {"method.sigma_lr": 5, "eval.every": 0})
    assert LIMIT / 2 < max(row["train/sigma"] for row in rows(run)[1:]) <= LIMIT * 1.0001
    assert "may not grow past 10" in faults(run)["sigma ran away"]["text"]


def test_the_users_own_strategy_is_stopped_with_the_cause():
    Path("doubling.py").write_text(DOUBLING)
    with pytest.raises(RunError, match=r"sigma has run away, from 0\.1 to .*Doubling\.update"):
        train(recipe("Lottery", 30, "doubling.py:Doubling"), "run")
