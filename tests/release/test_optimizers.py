"""Optimizers that a release pickled go on as they did there. Never write these files again."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import covey
from projects import FORMAT_1, FORMAT_2

FOLDERS = [FORMAT_1 / "optimizers", FORMAT_2 / "optimizers"]
FILES = {path.stem: path for folder in FOLDERS for path in folder.glob("*.pickle")}
# The step that its release took from each.
NEXT = {
    name: json.loads(path.with_name("next.json").read_text())[name] for name, path in sorted(FILES.items())
}


def f(x):
    return -((x - [0.5, 3, -1]) ** 2 * [1, 10, 100]).sum(axis=-1)


def load(name):
    return pickle.loads(FILES[name].read_bytes())


@pytest.mark.parametrize("name", NEXT)
def test_the_next_step_has_the_same_numbers(name):
    optimizer, expected = load(name), NEXT[name]
    if not name.endswith("asked"):
        assert optimizer.ask().tolist() == expected["points"]
    optimizer.tell(f(np.array(expected["points"])))
    np.testing.assert_allclose(optimizer.ask(), expected["next"], rtol=1e-11)
    assert optimizer.result.stop == expected["result"]["stop"]
    for field in expected["result"].keys() - {"stop"}:
        np.testing.assert_allclose(getattr(optimizer.result, field), expected["result"][field], rtol=1e-11)


def test_a_stored_search_solves_what_its_release_gave_up_on():
    optimizer, best = load("cma-es"), np.array([4.7e-9, 2.2e4, 3])
    while not optimizer.result.stop:
        optimizer.tell(-((optimizer.ask() / best - 1) ** 2).sum(axis=1))
    np.testing.assert_allclose(optimizer.result.mean, best, rtol=1e-6)


def test_a_stored_folder_goes_on_in_the_middle_of_its_step():
    stored, seen = Path(__file__).with_name("search-format-1"), []
    expected = json.loads((stored / "next.json").read_text())
    result = covey.maximize(
        lambda x: seen.append(x) or f(x),
        np.zeros(3),
        steps=6,
        bounds=(-5, 5),
        integers=[1],
        constraints=lambda x: x[0] - 0.4,
        out=shutil.copytree(stored / "search", "search"),
    )
    # The first call checks that this function has the stored one's value at the best point.
    np.testing.assert_allclose(seen[1:], expected["points"], rtol=1e-11)
    np.testing.assert_allclose(result.x, expected["x"], rtol=1e-11)
    assert result.evaluations == expected["evaluations"]
