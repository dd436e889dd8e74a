"""Making and reading runs in tests."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from safetensors.numpy import load_file

import covey
from covey import catalog

TOYS = Path(__file__).with_name("toys.py")
SLIDER = f"{TOYS.with_name('robots.py')}:Slider"
ROOT = TOYS.parents[1]
COVEY = [sys.executable, "-m", "covey"]
STRATEGIES = list(catalog.STRATEGIES)


def slow(*values):
    """A case of a test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def quick_for(*names, among=STRATEGIES):
    """Every case, but only the named ones in `make test`."""
    assert set(names) <= set(among)
    return [name if name in names else slow(name) for name in among]


def recipe(toy, steps=4, method="ars", **args):
    return {
        "task": {"name": toy if ":" in toy else f"{TOYS}:{toy}", "args": args},
        "method": {"name": method, "population": 8, "sigma": 0.1},
        "budget": {"steps": steps},
        "eval": {"every": 2, "episodes": 4},
        "compute": {"workers": 1},
    }


def train(tables, out, overrides=None):
    return covey.train(tables, overrides, out=out, progress=False)


def saved(tables, path):
    path.write_text(tomli_w.dumps(tables))
    return path


def command(*words, **options):
    return subprocess.run([*COVEY, *map(str, words)], capture_output=True, text=True, timeout=120, **options)


def rows(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def timeless(run):
    return [
        {key: x for key, x in row.items() if key not in ("seconds", "train/inference")} for row in rows(run)
    ]


def index(run):
    return json.loads((Path(run) / "checkpoints" / "index.json").read_text())


def faults(run):
    return {finding["fault"]: finding for finding in index(run)["findings"]}


def leaves(run):
    folder = Path(run) / "checkpoints" / f"step-{index(run)['row']['step']:06d}"
    return {key: array for file in folder.glob("*.safetensors") for key, array in load_file(file).items()}


def assert_same_state(one, other):
    np.testing.assert_equal(leaves(one), leaves(other))


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


# A few steps of each of these take a moment. Together they use every way in which a policy plays.
SMALL_METHODS = {
    "auto-es": {"name": "auto-es", "population": 8},
    "ars": {"name": "ars", "population": 8, "sigma": 0.3},
    "ppo": {"name": "ppo", "envs": 3, "rollout": 7, "batch": 8, "epochs": 1},
    "a2c": {"name": "a2c", "envs": 3},
    "dqn": {"name": "dqn", "rollout": 20, "warmup": 20, "batch": 8, "buffer": 200},
    "sac": {"name": "sac", "rollout": 20, "warmup": 20, "batch": 8, "buffer": 200, "critic": [8]},
    "erl": {
        "name": "erl",
        "population": 4,
        "updates": 2,
        "learner": {"warmup": 5, "batch": 8, "buffer": 500, "critic": [8]},
    },
    "pbt": {
        "name": "pbt",
        "population": 2,
        "interval": 2,
        "learner": {"name": "ppo", "envs": 2, "rollout": 7},
    },
}


def small_recipe(task, method, steps=4, model=None, **args):
    return recipe(task, steps, **args) | {
        "method": SMALL_METHODS[method],
        "model": {"hidden": [8]} | (model or {}),
    }


def assert_resumes_exactly(tables):
    """Check that a stop halfway, and another number of workers, change nothing. Return the unbroken run."""
    steps = tables["budget"]["steps"]
    whole, broken = train(tables, "whole"), train(tables, "broken", {"budget.steps": steps // 2})
    on_device = "device" in json.loads((broken / "run.json").read_text())["versions"]
    on_device |= tables["method"]["name"] == "pbt"  # which shards its members over the devices
    workers = 1 if on_device else 2  # another number of devices may round differently
    covey.resume(broken, {"budget.steps": steps, "compute.workers": workers}, progress=False)
    assert timeless(broken) == timeless(whole)
    assert_same_state(broken, whole)
    return whole


def played(policy, env, seed):
    """The total reward of one episode, played through Gymnasium's own interface."""
    (observation, _), total, ended = env.reset(seed=seed), 0.0, False
    while not ended:
        observation, reward, *ends, _ = env.step(policy.act(observation))
        total, ended = total + reward, any(ends)
    return total
