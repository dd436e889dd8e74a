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
