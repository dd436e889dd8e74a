"""Atari games, against the preprocessing that the docs give for an exported policy."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import covey
from covey import UsageError
from covey.control.envs import registry
from covey.recipe.settings import EnvironmentSettings
from runs import ROOT, rows, train

pytest.importorskip("ale_py")
pytest.importorskip("cv2")

FIRST = np.zeros(1, np.int32)


def find(name="gym:ALE/Pong-v5", **args):
    return registry.find(EnvironmentSettings(name=name, args=args))


def open_slots(name="gym:ALE/Pong-v5", **args):
    return find(name, **args).open(1, 1, lambda env_id: None)[0]


def screens(envs, seed, actions):
    first = envs.reset(FIRST, np.array([seed]))
    return np.concatenate([first.features, *(envs.step(FIRST, np.array([a])).features for a in actions)])


def test_the_recipe_runs_quietly_and_the_docs_replay_its_export(capfd):
    small = {"task.args.max_episode_steps": 30, "model.reference": 4, "method.population": 2}
    run = train(
        "freeway-openes", "run", small | {"budget.steps": 1, "eval.episodes": 1, "compute.workers": 1}
    )
    assert "A.L.E" not in capfd.readouterr().err
    assert rows(run)[1]["samples"] == 60
    assert "ale-py" in json.loads((run / "run.json").read_text())["versions"]

    covey.export(run, Path("policy.onnx"))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/policies.md").read_text(), re.S)
    exec(next(block for block in blocks if "AtariPreprocessing" in block), docs := {})
    moves = np.random.default_rng(0).integers(3, size=30)
    theirs = np.array([docs["observation"], *(docs["env"].step(move)[0] for move in moves)])
    np.testing.assert_array_equal(screens(open_slots("gym:ALE/Freeway-v5"), 0, moves), theirs.reshape(31, -1))
    (exported,) = docs["session"].run(["action"], {"observation": theirs.astype(np.float32)})
    np.testing.assert_array_equal(exported, covey.load(run).act(theirs))


@pytest.mark.parametrize(
    ("args", "shape", "network"),
    [
        ({"obs_type": "rgb", "screen_size": 42, "stack_size": 2, "frameskip": 2}, (2, 42, 42, 3), True),
        ({"obs_type": "ram"}, (128,), False),
    ],
)
def test_a_seed_decides_the_episode_whatever_was_played_before(args, shape, network):
    envs, moves = open_slots(**args), np.random.default_rng(0).integers(6, size=60)
    one, other, again = (screens(envs, seed, moves) for seed in (1, 2, 1))
    assert (envs.description.observations.shape, envs.description.observations.pixels) == (shape, network)
    assert (one == again).all() and (one != other).any()


def test_the_time_limit_is_the_games_own_unless_another_is_set():
    assert [find().limit, find(frameskip=2).limit, find(max_episode_steps=9).limit] == [27_000, 54_000, 9]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("gym:ALE/Pongg-v5", {}, 'Did you mean "ALE/Pong-v5"'),
        ("gym:ALE/space_invaders", {}, 'Did you mean "ALE/SpaceInvaders-v5"'),
        ("gym:Breakout-v5", {}, 'Did you mean "ALE/Breakout-v5"'),
        ("gym:PongNoFrameskip-v4", {}, 'Did you mean "ALE/Pong-v5"'),
        ("gym:ALE/Pong-v5", {"frame_skip": 2}, 'Did you mean "frameskip"'),
        ("gym:ALE/Pong-v5", {"frameskip": 0}, "task.args.frameskip = 0: should be greater"),
        ("gym:ALE/Pong-v5", {"obs_type": "grey"}, '"grayscale" or "rgb"'),
        ("gym:ALE/Pong-v5", {"obs_type": "ram", "stack_size": 2}, "stack_size is for screens"),
    ],
)
def test_mistakes_are_named(name, args, message):
    with pytest.raises(UsageError, match=message):
        find(name, **args)


def test_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.setattr("covey.catalog.find_spec", lambda package: package != "cv2")
    with pytest.raises(UsageError, match=re.escape("pip install 'covey[atari]'")):
        find()
