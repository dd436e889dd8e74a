"""ES on real workers, from the recipe to the run folder."""

import gymnasium
import numpy as np
import onnxruntime
import pytest

import covey
from covey import RunError, UsageError, seeds
from runs import (
    ROOT,
    SLIDER,
    assert_same_state,
    leaves,
    quick_for,
    recipe,
    rows,
    slow,
    timeless,
    train,
)
from toys import ACTIONS, OBSERVATIONS, Bandit, Track


@pytest.mark.parametrize("method", quick_for("ars", "openes", "cma-es", "ga"))
def test_the_action_moves_to_the_best_one(method):
    run = train(recipe("Bandit", steps=80, method=method), "run", {"method.sigma": 0.02})
    assert covey.load(run).act(np.ones(2)) == pytest.approx([0.5], abs=0.05)


@pytest.mark.parametrize("method", quick_for("ars"))
def test_the_defaults_solve_cartpole(method):
    tables = {"task.name": "gym:CartPole-v1", "method.name": method, "budget": {"reward": 475, "steps": 50}}
    assert rows(train(tables, "run", {"compute.workers": 1}))[-1]["eval/reward"] >= 475


def test_the_example_environment_learns():
    history = rows(train({"task.name": f"{ROOT}/examples/reach.py:Reach", "budget.steps": 40}, "run"))
    assert history[-1]["eval/reward"] > history[0]["eval/reward"] / 2


@pytest.mark.slow
def test_hopper_learns_and_plain_gymnasium_agrees_on_the_export(tmp_path):
    run = train("hopper-ars", "run", {"budget.steps": 20, "eval.episodes": 3, "compute.workers": 1})
    covey.export(run, tmp_path / "policy.onnx")
    session, env, total = onnxruntime.InferenceSession("policy.onnx"), gymnasium.make("Hopper-v5"), 0.0
    for seed in range(3):
        (observation, _), over = env.reset(seed=seed), False
        while not over:
            (action,) = session.run(None, {"observation": observation[None].astype(np.float32)})[0]
            observation, reward, terminated, truncated, _ = env.step(action)
            total, over = total + reward, terminated or truncated
    first, *_, last = rows(run)
    assert last["eval/reward"] > first["eval/reward"] + 50
    assert total / 3 == pytest.approx(last["eval/reward"], rel=0.02)


@pytest.mark.parametrize(("observations", "actions"), [*zip(OBSERVATIONS, ACTIONS, strict=True)])
def test_every_kind_of_space_trains(observations, actions):
    history = rows(train(recipe("Shaped", steps=10, observations=observations, actions=actions), "run"))
    assert history[-1]["eval/reward"] > history[0]["eval/reward"]


@pytest.mark.parametrize(
    ("task", "method"),
    [
        ("Track", "openes"),
        ("gym:Hopper-v5", "ars"),
        slow("gym:Ant-v5", "openes"),
        slow(SLIDER, "ars"),
    ],
)
def test_compute_and_evaluation_never_change_training(task, method):
    tables = recipe(task, steps=3, method=method, max_episode_steps=60)
    plain = train(tables, "plain", {"method.episodes": 2})
    for name, changes in {
        "two": {"compute.workers": 2, "eval.every": 1},
        "five": {"compute.workers": 5, "compute.chunk": 3, "eval.every": 0},
        "single": {"compute.chunk": 1},
    }.items():
        other = train(tables, name, {"method.episodes": 2} | changes)
        assert_same_state(other, plain)
        assert timeless(other)[-1] == timeless(plain)[-1]


def test_both_paths_train_the_same_policy():
    tuned = train(recipe("gym:Hopper-v5"), "tuned")
    general = train(recipe("gym:Hopper-v5", xml_file="hopper.xml"), "general")
    assert "eval/parts/forward" in rows(tuned)[0].keys() - rows(general)[0].keys()
    assert_same_state(general, tuned)


def test_another_seed_trains_differently_on_the_same_evaluation(run):
    other = train(recipe("Track", steps=6), "other", {"seed": 1})
    assert rows(other)[0] == rows(run)[0]
    assert (leaves(other)["weights"] != leaves(run)["weights"]).all()


def test_the_normaliser_sees_exactly_the_shared_training_episodes():
    run, seen = train(recipe("Track", steps=2), "run", {"method.episodes": 5}), []
    for seed in [*seeds.training_seeds(0, 0, 5), *seeds.training_seeds(0, 1, 5)]:
        env = Track()
        seen.append(env.reset(seed=int(seed))[0])
        seen += [env.step([0])[0] for _ in range(env.length - 1)]
    moments = covey.load(run).moments
    assert len(np.unique(seen, axis=0)) == len(seen)
    assert moments.seen == rows(run)[-1]["samples"] == 8 * len(seen)
    np.testing.assert_allclose([moments.mean, moments.std()], [np.mean(seen, 0), np.std(seen, 0)])


def test_nothing_after_an_episodes_end_counts():
    run = train(recipe("Afterlife", steps=1, max_episode_steps=1000), "run")
    last = rows(run)[-1]
    assert (last["train/reward"], last["eval/reward"], last["eval/length"], last["samples"]) == (3, 3, 3, 24)
    assert (covey.load(run).moments.mean == 1).all()


@pytest.mark.parametrize(("method", "level"), [("ars", 0.0), ("openes", 0.35), ("cma-es", 0.35)])
def test_a_constant_reward_moves_nothing_and_says_so_once(method, level, caplog):
    run = train(recipe("Bandit", method=method, constant=level, length=3), "run")
    assert (covey.load(run).weights == covey.load(run, step=0).weights).all()
    assert [row["train/flat"] for row in rows(run)[1:]] == [1] * 4
    (note,) = caplog.messages
    assert "same fitness" in note
    assert "method.sigma" in note


def test_the_shift_steers_training_but_rewards_are_reported_raw():
    tables = recipe("gym:Hopper-v5", steps=1)
    auto, one, zero = (train(tables, str(shift), {"method.shift": shift}) for shift in ("auto", 1, 0))
    assert_same_state(auto, one)
    assert (leaves(one)["weights"] != leaves(zero)["weights"]).any()
    for key in ("train/reward", "train/max"):
        assert rows(one)[1][key] == rows(zero)[1][key]
    assert rows(one)[1]["train/parts/survive"] == rows(one)[1]["train/length"] - 1


def test_a_shift_that_cancels_the_reward_leaves_no_signal():
    run = train(recipe("Survivor"), "run", {"method.shift": 0.1})
    assert all(row["train/flat"] and row["train/std"] > 0 for row in rows(run)[1:])
    assert not covey.load(run).weights.any()


def test_start_states_from_the_global_generators_are_shared_and_repeat():
    history = rows(train(recipe("Unseeded", steps=2), "run"))
    assert history[1]["train/flat"] == 1
    assert history[1]["train/reward"] != history[2]["train/reward"]
    assert history[0]["eval/reward"] == history[2]["eval/reward"]


def test_a_class_that_names_the_time_limit_is_given_it():
    assert rows(train(recipe("Limited", steps=0, max_episode_steps=9), "run"))[0]["eval/length"] == 9


def test_a_file_inside_a_package_imports_relatively(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text("from toys import Bandit")
    (tmp_path / "lab/env.py").write_text("from . import Bandit")
    assert rows(train(recipe("lab/env.py:Bandit", steps=0), "run"))[0]["eval/reward"] == -0.25


def test_weights_that_overflow_stop_the_run():
    with pytest.raises(RunError, match="overflowed"):
        train(recipe("Track"), "run", {"method.lr": 1e300})
    assert np.isfinite(leaves("run")["weights"]).all()


def test_an_environment_with_no_end_is_cut_short_with_a_note(caplog):
    assert rows(train(recipe("Endless", steps=0), "run"))[0]["eval/length"] == 10_000
    assert "max_episode_steps" in caplog.text


def test_an_environment_registered_by_the_calling_program():
    class Local(Bandit):
        def reward(self, action):
            return 7.0

    gymnasium.register("Local-v0", entry_point=Local, max_episode_steps=3, kwargs={"length": 9})
    assert rows(train(recipe("gym:Local-v0", steps=0), "run"))[0]["eval/reward"] == 21


def test_a_policy_too_large_for_memory_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"needs about [\d,.]+ GiB"):
        train(recipe("Bandit"), "run", {"model.hidden": [1_000_000, 1_000_000]})
    assert not (tmp_path / "run").exists()


def test_full_cma_of_a_deep_policy_is_refused_with_its_size_and_an_alternative(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.system.memory.total", lambda: 64 * 2**30)
    with pytest.raises(UsageError, match=r'66,817 x 66,817 covariance matrix \(33.3 GiB.*Use "sep-cma-es"'):
        train(recipe("Bandit", method="cma-es"), "run", {"model.hidden": [256, 256], "model.bias": True})
    assert not (tmp_path / "run").exists()


def test_init_starts_from_another_runs_model_even_with_another_method(run):
    child = train(recipe("Track", method="openes"), "child", {"model.init": run})
    assert rows(child)[0]["eval/reward"] == rows(run)[-1]["eval/reward"]
    assert covey.load(child).moments.seen == rows(run)[-1]["samples"] + rows(child)[-1]["samples"]
    kept = train(recipe("Track", steps=0), "kept", {"model.init": run / "checkpoints/step-000003"})
    assert (covey.load(kept).weights == covey.load(run, step=3).weights).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.hidden": [8]}, r"model.hidden = \[8\], but the model to start from has \[\]"),
        ({"task.name": "gym:CartPole-v1"}, r"observations are Box\(\(2,\)\), but .* Box\(\(4,\)\)"),
        ({"model.init": "nowhere"}, "model.init: There is no run folder"),
    ],
)
def test_an_init_that_does_not_fit_is_refused(run, changes, message):
    with pytest.raises(UsageError, match=message):
        train(recipe("Track"), "child", {"model.init": run} | changes)
