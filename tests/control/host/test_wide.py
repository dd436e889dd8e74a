"""An observation of 100,000 numbers takes memory in proportion to the policy, not to the population."""

import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from covey import UsageError
from covey.control.task import ControlTask
from covey.recipe import loading
from covey.recipe.validation import validate
from covey.system import memory
from runs import TOYS, recipe

MEMBERS = 32


def test_a_wide_policy_plays_a_few_members_at_a_time_and_is_refused_only_if_those_do_not_fit(monkeypatch):
    tables = recipe(f"{TOYS.with_name('fickle.py')}:Wide", length=1)
    overrides = {"model.hidden": [32], "method.population": MEMBERS, "method.episodes": 1}
    with closing(
        ControlTask(validate(loading.override(loading.read(tables), overrides)), Path.cwd())
    ) as task:
        assert not task.description.double  # which would double the size of RL's samples
        monkeypatch.setattr(memory, "total", lambda: 2**27)
        with pytest.raises(UsageError, match=r"3,200,0\d\d weights.*GiB"):
            task.first_model(None)
        monkeypatch.setattr(memory, "total", lambda: 2**30)
        policy = task.first_model(None)
        tracemalloc.start()
        try:
            played = task.play(policy, np.arange(MEMBERS), lambda x: np.tile(policy.weights, (len(x), 1)))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert played.succeeded.all()
    assert peak < MEMBERS * policy.weights.nbytes / 3
