"""A run of any family, killed at random moments, ends as it would have."""

import random
import subprocess
import time
from pathlib import Path

import pytest

from projects import FAMILIES
from runs import COVEY, assert_same_state, index, rows, timeless, wait_for

STEPS = 30


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_kills_at_random_moments_change_nothing(project, family):
    def start(out):
        # It saves at every step, so that many a kill lands inside a save.
        words = ["train", project / family / "recipe.toml", f"budget.steps={STEPS}", "checkpoint.minutes=0"]
        return subprocess.Popen([*COVEY, *words, "--out", out], stderr=subprocess.DEVNULL)

    assert start("whole").wait() == 0
    *_, before, last = rows("whole")
    a_step = last["seconds"] - before["seconds"] + 0.02  # with its save
    draw, log = random.Random(family), Path("killed/metrics.jsonl")
    with start("killed") as process:  # before the first checkpoint
        wait_for(Path("killed/run.json").exists)
        process.kill()
    for step in sorted(draw.sample(range(STEPS // 2), 3)):
        with start("killed") as process:
            reached = max(step, log.read_text().count("\n") if log.exists() else 0)
            wait_for(lambda reached=reached: log.exists() and log.read_text().count("\n") > reached)
            time.sleep(draw.uniform(0, a_step))
            process.kill()
    assert index("killed")["row"]["step"] < STEPS
    assert start("killed").wait() == 0
    assert_same_state("killed", "whole")
    assert timeless("killed") == timeless("whole")
