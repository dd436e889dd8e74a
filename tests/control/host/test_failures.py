"""Environments that raise, hang, crash or give NaN."""

import numpy as np
import psutil
import pytest

import covey
from covey import RunError, UsageError
from runs import TOYS, assert_same_state, index, leaves, recipe, rows, timeless, train


@pytest.fixture(autouse=True)
def _no_worker_is_left_behind():
    yield
    assert not psutil.Process().children()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"raised ValueError: .*gripper jammed\nat .*toys.py, line \d+, in step"),
        ("hang", "hung: one call took over 1 s"),
        ("crash", r"killed its worker process \(signal 9"),
    ],
)
def test_a_fault_stops_the_run_and_once_mended_it_resumes(tmp_path, fault, message):
    switch = tmp_path / "switch"
    tables = recipe("Faulty", steps=20, fault=fault, above=0.4, switch=str(switch))
    whole = train(tables, "whole")
    switch.touch()
    with pytest.raises(RunError, match=message) as caught:
        train(tables, "run", {"task.timeout": 1, "compute.workers": 2})
    step = index("run")["row"]["step"]
    assert 0 < step == rows("run")[-1]["step"]
    assert f"Step {step} is saved" in str(caught.value)
    switch.unlink()
    covey.resume("run", {"task.timeout": 60}, progress=False)
    assert_same_state("run", whole)
    assert timeless("run") == timeless(whole)


@pytest.mark.parametrize("fault", ["raise", "hang", "crash", "blind"])
def test_failed_episodes_rank_last_exactly_as_a_nan_reward_does(fault, caplog):
    nan = train(recipe("Faulty", steps=1, fault="nan"), "nan")
    assert 0 < rows(nan)[1]["train/failed"] < 8
    assert "failed or gave NaN" in caplog.text
    assert covey.load(nan).act(np.ones(2)) < 0.05

    changes = {"task.on_error": "rank-last", "task.timeout": 1, "compute.workers": 2}
    run = train(recipe("Faulty", steps=1, fault=fault), "run", changes)
    assert rows(run)[1]["train/failed"] == rows(nan)[1]["train/failed"]
    assert_same_state(run, nan)


@pytest.mark.parametrize("fault", ["nan", "raise"])
def test_when_every_member_fails_the_run_stops_whole(fault):
    with pytest.raises(RunError, match="every member failed"):
        train(recipe("Faulty", fault=fault, above=-2), "run", {"task.on_error": "rank-last"})
    (row,) = rows("run")
    assert (row["eval/reward"], row["eval/failed"]) == (None, 4)
    assert all(np.isfinite(leaf).all() for leaf in leaves("run").values())


def test_a_slow_episode_of_quick_steps_is_no_hang():
    run = train(recipe("Bandit", steps=0, length=50, pause=0.01), "run", {"task.timeout": 1})
    assert rows(run)[0]["eval/length"] == 50


def test_an_environment_can_manage_processes_and_is_closed(tmp_path):
    train(recipe("Simulator", steps=0), "run", {"task.timeout": 10})
    assert (tmp_path / "closed").read_text() == "x" * 4


def test_the_old_gym_api_is_named():
    with pytest.raises(RunError, match="step must return"):
        train(recipe("OldApi"), "run")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (recipe("Bandt"), 'Did you mean "Bandit"'),
        (recipe("Bandit", lenght=3), "unexpected keyword argument 'lenght'"),
        (recipe("Bandit", max_episode_steps=0), "must be a whole number"),
        (recipe("Texty"), "observations are Text"),
        (recipe("Path"), "Subclass gymnasium.Env, covey.Robot or"),
        (recipe("absent.py:Env"), "no such file"),
        (recipe("gym:absent:Env-v0"), "No module named 'absent'"),
        (recipe("gym:toys:Trak-v0"), 'Did you mean "Track-v0"'),
        (recipe("gym:Hopper-v5", healthy_z_range=1), "like its default"),
        (recipe("gym:Hopper-v5", terminate_when_unhealthy="no"), "like its default"),
        ({"task.name": "Hopper-v5"}, 'perhaps "gym:Hopper-v5"'),
        ({"task.name": str(TOYS)}, "needs the name of a class"),
    ],
)
def test_a_task_that_cannot_be_made_is_refused_before_any_folder_is(tmp_path, tables, message):
    with pytest.raises(UsageError, match=message):
        train(tables, "run")
    assert not (tmp_path / "run").exists()
