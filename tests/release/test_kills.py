"""A run of any family, killed at random moments, ends as it would have."""

import random
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import covey
from projects import FAMILIES
from runs import COVEY, assert_same_state, slow, timeless, train, wait_for


def logged():
    log = Path("killed/metrics.jsonl")
    return log.read_text().count("\n") if log.exists() else 0


@contextmanager
def killed_afterwards(recipe):
    # It saves at every step, so that many a kill lands inside a save.
    words = ["train", recipe, "budget.steps=2000", "checkpoint.minutes=0", "--out", "killed"]
    with subprocess.Popen([*COVEY, *words], stderr=subprocess.DEVNULL) as process:
        try:
            yield
            assert process.poll() is None
        finally:
            process.kill()


def wait_for_a_row():
    """Return the seconds that it took."""
    start, before = time.monotonic(), logged()
    wait_for(lambda: logged() > before)
    return time.monotonic() - start


@pytest.mark.parametrize("kills", [1, slow(4)])
@pytest.mark.parametrize("family", FAMILIES)
def test_kills_at_random_moments_change_nothing(project, family, kills):
    recipe, draw = project / family / "recipe.toml", random.Random(family)
    if kills > 1:
        with killed_afterwards(recipe):  # before the first checkpoint
            wait_for(Path("killed/run.json").exists)
    for _ in range(kills):
        with killed_afterwards(recipe):
            seconds = [wait_for_a_row() for _ in range(draw.randint(3, 5))]
            time.sleep(draw.uniform(0, seconds[-1]))
    budget = {"budget.steps": logged() + 2}
    assert_same_state(covey.resume("killed", budget, progress=False), train(recipe, "whole", budget))
    assert timeless("killed") == timeless("whole")
