import json

import numpy as np
import pytest

from covey import UsageError
from covey.control.envs.robot_batch import RobotBatch
from robots import Slider
from runs import ROOT, SLIDER, recipe, rows, train


def test_randomised_masses_reach_the_physics():
    envs = RobotBatch(Slider(), size=3, threads=2, heartbeat=lambda _: None)
    ids = np.arange(3, dtype=np.int32)
    for seeds in ([1, 2, 3], [3, 9, 9]):
        envs.reset(ids, np.array(seeds))
        speed = envs.step(ids, np.full((3, 1), 4, np.float32)).features[:, 0]
        masses = [2 * np.random.default_rng(seed).uniform(1, 3) for seed in seeds]
        np.testing.assert_allclose(speed, 4 / np.array(masses) * 0.01)


def test_slots_keep_their_own_clocks():
    robot = Slider()
    robot.max_episode_steps = 3
    envs = RobotBatch(robot, size=2, threads=1, heartbeat=lambda _: None)
    both, second = np.array([0, 1], np.int32), np.array([1], np.int32)
    envs.reset(both, np.array([0, 0]))
    truncated = [envs.step(ids, np.zeros((len(ids), 1))).truncated.tolist() for ids in (second, both, both)]
    assert truncated == [[False], [False, False], [False, True]]


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("flat", r"observe has shape \[3\]. It must be \[3, features\]"),
        ("column", r'reward "speed" has shape \[3, 1\]. It must be \[3\]'),
        ("undeclared", r'"xpos" is not among .*\n.*robots.py, line \d+, in observe'),
        ("edits", "read-only"),
        ("silent", "done is None"),
        ("misnames", 'Did you mean "body_mass"'),
    ],
)
def test_a_flawed_robot_is_refused_before_training(tmp_path, flaw, message):
    with pytest.raises(UsageError, match=message):
        train(recipe(SLIDER, flaw=flaw), "run")
    assert not (tmp_path / "run").exists()


def test_a_simulation_that_diverges_is_a_failure_and_leaves_no_litter(tmp_path):
    run = train(recipe(SLIDER, steps=0, flaw="diverges"), "run", {"eval.episodes": 10})
    diverging = sum(np.random.default_rng(seed).uniform() < 0.5 for seed in range(10))
    assert (rows(run)[0]["eval/failed"], rows(run)[0]["eval/reward"]) == (diverging, 10.0)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_hang_in_batched_code_fails_only_the_episodes_that_cause_it():
    overrides = {"task.on_error": "rank-last", "task.timeout": 1, "method.population": 2, "method.sigma": 1}
    assert rows(train(recipe(SLIDER, steps=1, flaw="hangs"), "run", overrides))[1]["train/failed"] == 1


def test_the_example_robot_learns_and_logs_its_parts():
    run = train(ROOT / "examples/cart.toml", "run", {"compute.workers": 1})
    first, *_, last = rows(run)
    assert first["eval/reward"] < 50
    assert last["eval/reward"] > 200
    for stage in ("train", "eval"):
        parts = last[f"{stage}/parts/speed"] + last[f"{stage}/parts/effort"]
        assert parts == pytest.approx(last[f"{stage}/reward"])
    hashed = json.loads((run / "run.json").read_text())["files"]
    assert {*hashed} == {str(ROOT / "examples" / name) for name in ("cart.py", "cart.xml")}
