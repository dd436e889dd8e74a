from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest

import covey
from covey.control.drafting import Drafting
from covey.control.envs import draft, mujoco_tasks, registry
from covey.control.envs.robot_batch import RobotBatch
from covey.errors import UsageError
from covey.recipe.settings import EnvironmentSettings
from runs import SLIDER, assert_same_state, played, rows, slow, timeless, train

SMALL_PPO = {"name": "ppo", "envs": 2, "rollout": 256, "batch": 256, "epochs": 1}


def recipe(task, steps, method=None):
    return {
        "task": {"name": task, "draft": True},
        "method": method or {"name": "auto-es", "population": 16},
        "budget": {"steps": steps},
        "eval": {"every": 0, "episodes": 2},
        "compute": {"workers": 1},
    }


@pytest.mark.parametrize(
    ("robot", "substeps"),
    [
        ("Hopper", [4, 2, 1]),
        ("Humanoid", [5, 3, 2]),
        ("Ant", [5]),
        ("Swimmer", [4, 2]),
        ("HalfCheetah", []),
    ],
)
def test_a_draft_keeps_its_timestep_within_half_of_any_contacts_time_constant(robot, substeps):
    robot = getattr(mujoco_tasks, robot)()
    assert [level.substeps for level in draft.of_robot(robot.model, robot.frame_skip)] == substeps


@pytest.mark.parametrize(
    ("task", "level", "substeps"),
    [("Hopper-v5", 3, 1), ("Ant-v5", 1, 5), ("Humanoid-v5", 3, 2), ("Reacher-v5", 1, 2)],
)
def test_a_draft_is_gymnasium_with_another_integrator_and_timestep(task, level, substeps):
    envs, _ = registry.find(EnvironmentSettings(name=f"gym:{task}")).open(1, 1, lambda _: None, level)
    env, ids = gymnasium.make(task).unwrapped, np.zeros(1, np.int32)
    env.model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    env.model.opt.timestep, env.frame_skip = env.dt / substeps, substeps
    env.reset(seed=3)
    envs.reset(ids, np.array([3]))
    for action in np.random.default_rng(0).uniform(-1, 1, (12, *env.action_space.shape)).astype(np.float32):
        observation, reward, *_ = env.step(action)
        np.testing.assert_allclose(envs.step(ids, action[None]).features[0], observation, atol=1e-9)
        assert envs.rewards().reward[0] == pytest.approx(reward)


def test_a_draft_keeps_the_changes_that_a_robot_made_to_its_model():
    def last_features(weight):
        robot, ids = mujoco_tasks.Ant(), np.zeros(1, np.int32)
        robot.model.opt.gravity[2] *= weight
        envs = RobotBatch(robot, 1, 1, lambda _: None, level=1)
        envs.reset(ids, np.array([3]))
        return np.array([envs.step(ids, np.zeros((1, 8))).features[0] for _ in range(20)])

    plain = last_features(1)
    assert plain[:, 27:].any()  # the contact forces
    np.testing.assert_allclose(last_features(1 + 1e-12), plain, atol=1e-6)
    assert last_features(0)[-1, 0] > plain[-1, 0] + 0.05


def test_evaluation_is_on_the_true_physics_and_draft_samples_are_counted_apart():
    run = train(recipe("gym:Hopper-v5", 12), "run")
    *_, last = logged = rows(run)
    policy, env = covey.load(run), gymnasium.make("Hopper-v5")
    totals = [played(policy, env, seed) for seed in range(2)]
    assert last["eval/reward"] == pytest.approx(np.mean(totals))
    assert last["eval/reward"] > logged[0]["eval/reward"]
    true_samples = sum(row["train/check_samples"] for row in logged[1:])
    assert last["train/draft"] == 3
    assert true_samples > 0
    assert last["train/draft_samples"] == last["samples"] - true_samples


def test_a_draft_has_contact_forces_even_if_the_model_turns_its_sensors_off(tmp_path):
    text = Path(mujoco_tasks.Ant.xml).read_text()
    assert text.count('timestep="0.01"/>') == 1
    (tmp_path / "ant.xml").write_text(
        text.replace('timestep="0.01"/>', 'timestep="0.01"><flag sensor="disable"/></option>')
    )
    robot, ids = mujoco_tasks.Ant(), np.zeros(1, np.int32)
    robot.xml = str(tmp_path / "ant.xml")
    envs = RobotBatch(robot, 1, 1, lambda _: None, level=1)
    envs.reset(ids, np.array([0]))
    assert any(envs.step(ids, np.zeros((1, 8))).features[0, 27:].any() for _ in range(20))


def test_only_a_later_restart_returns_to_the_cheapest_draft():
    resumed = Drafting(0, cheapest=3).after(restarts=2)  # from a checkpoint that did not count them
    assert (resumed.level, resumed.after(2).level, resumed.after(3).level) == (0, 0, 3)


def test_it_is_off_unless_the_recipe_says_so():
    run = train(recipe("gym:Hopper-v5", 2), "run", {"task.draft": False})
    assert not any("draft" in key for row in rows(run) for key in row)


def parts_at(true, draft, error=0):
    """Return the first of 200 comparisons at which the draft is left, given the scores as functions of it."""
    state = Drafting(2)
    for time in range(200):
        state = state._replace(samples=1000 * time).compared(true(time), draft(time), error)
        if state.misleads:
            return time
    return None


def rising(until, slope=10):
    return lambda time: slope * min(time, until)


def test_a_draft_is_kept_while_the_true_score_rises_or_is_level_with_its_own():
    assert parts_at(rising(200, slope=7), rising(200)) is None
    assert parts_at(rising(20), rising(20)) is None
    assert parts_at(rising(20, slope=5), rising(20), error=1000) is None


def test_a_larger_lag_is_borne_for_a_shorter_time():
    half, large, small = (parts_at(rising(40, slope), rising(40)) for slope in (5, 7, 9))
    assert half < 40 < large < small / 2


def test_the_luck_of_a_few_episodes_does_not_end_a_draft():
    for seed in range(20):
        luck = np.random.default_rng(seed).normal(1, 0.1, (2, 200))
        assert parts_at(*(lambda time, own=own: own[time] * 10 * time for own in luck)) is None


def test_failures_on_the_true_physics_end_a_draft():
    assert parts_at(lambda time: np.nan if time >= 5 else time, rising(200, 1)) == 6


def test_a_search_that_starts_again_gets_the_cheapest_draft_again(monkeypatch):
    monkeypatch.setattr("covey.control.auto.attempts.HEAT", 4)
    monkeypatch.setattr("covey.control.drafting._SPACING", 0.01)
    monkeypatch.setattr(Drafting, "compared", lambda self, *_: self._replace(strikes=2))
    run = train(recipe("gym:Hopper-v5", 8, {"name": "auto-es", "population": 8, "starts": 2}), "run")
    assert [row["train/draft"] for row in rows(run)[1:]] == [3, 1, 0, 0, 0, 0, 3, 1]


@pytest.mark.parametrize(
    "method",
    [None, slow({"name": "ars", "population": 8}), slow(SMALL_PPO)],
    ids=["auto-es", "ars with its probe", "ppo"],
)
def test_training_moves_to_the_true_physics_and_resumes_exactly(method, monkeypatch, capsys):
    for name, value in {"_SPACING": 0.01, "_PATIENCE": 1}.items():
        monkeypatch.setattr(f"covey.control.drafting.{name}", value)
    monkeypatch.setattr(Drafting, "compared", lambda self, *_: self._replace(strikes=int(self.samples > 0)))
    tables = recipe("gym:Hopper-v5", 6, method)
    whole = covey.train(tables, out="whole")
    assert [row["train/draft"] for row in rows(whole)[1:]][-3:] in ([1, 0, 0], [0, 0, 0])
    assert "so training goes on with the true one" in capsys.readouterr().err
    cut = train(tables, "cut", {"budget.steps": 2, "compute.workers": 2})
    for steps in (3, 6):
        covey.resume(cut, {"budget.steps": steps}, progress=False)
    assert_same_state(whole, cut)
    assert timeless(whole)[-1] == timeless(cut)[-1]


def test_a_run_of_no_steps_goes_on():
    run = covey.resume(train(recipe("gym:Hopper-v5", 0), "run"), {"budget.steps": 1}, progress=False)
    assert rows(run)[-1]["train/draft"] == 3


def test_a_level_on_which_the_robot_diverges_is_never_used():
    run = train(recipe(SLIDER.replace("Slider", "Stiff"), 3), "run")
    assert {row["train/draft"] for row in rows(run)[1:]} <= {1, 2}  # of 4
    assert not any(row["train/failed"] for row in rows(run)[1:])


@pytest.mark.parametrize("task", ["gym:CartPole-v1", "gym:HalfCheetah-v5", "jax:Pendulum-v1"])
def test_a_task_with_no_draft_physics_is_refused(task, tmp_path):
    with pytest.raises(UsageError, match=r"has no draft physics.*Leave task\.draft out"):
        train(recipe(task, 1), "run")
    assert not (tmp_path / "run").exists()
