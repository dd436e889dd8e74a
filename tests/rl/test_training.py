"""RL through the loop: resuming, exporting, crossing with ES, and what can go wrong."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest

import covey
from covey import RunError, UsageError
from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run import checkpoint
from runs import ROOT, TOYS, assert_same_state, index, leaves, recipe, rows, slow, timeless, train

JAX_TOYS, EXAMPLE = TOYS.with_name("jax_toys.py"), ROOT / "examples/reinforce.py"
REPLAY = {"batch": 8, "warmup": 30, "buffer": 70, "updates": 3}
SMALL = {
    "a2c": {"critic": [8]},
    "ppo": {"critic": [8], "batch": 16, "epochs": 2},
    "dqn": REPLAY,
    **{name: REPLAY | {"critic": [8]} for name in ("ddpg", "td3", "sac")},
}


def tables(task, method, steps=6, **args):
    own = {"name": method, "envs": 3, "rollout": 7} | SMALL.get(method, {})
    return recipe(task, steps, **args) | {"method": own, "model": {"hidden": [8]}}


@pytest.mark.parametrize(
    ("task", "method"),
    [
        ("gym:Hopper-v5", "ppo"),
        slow("Track", "sac"),
        ("jax:CartPole-v1", "dqn"),
        slow(f"{JAX_TOYS}:Target", "td3"),
    ],
)
def test_a_resumed_run_is_the_same_run_whatever_is_evaluated_and_on_any_workers(task, method):
    whole = train(tables(task, method, 10), "whole")
    parts = train(tables(task, method, 4), "parts", {"eval.every": 1})
    covey.resume(parts, {"budget.steps": 10, "eval.every": 2, "compute.workers": 2}, progress=False)
    assert_same_state(whole, parts)
    assert timeless(whole)[4:] == timeless(parts)[4:]
    assert rows(whole)[-1]["samples"] == 210 and rows(whole)[-1]["train/critic_loss"] > 0


def test_a_minibatch_need_not_divide_the_rollout():
    odd = {"method.envs": 1, "method.rollout": 65, "method.batch": 64}
    last = rows(train(tables("Track", "ppo", 2), "run", odd))[-1]
    assert last["samples"] == 130 and last["train/kl"] > 0


def test_ppo_solves_cartpole_and_plain_gymnasium_agrees_on_the_export():
    run = train("cartpole-ppo", "run", {"budget.samples": 40_000, "eval.episodes": 4, "compute.workers": 1})
    covey.export(run, Path("policy.onnx"))
    session, env, total = onnxruntime.InferenceSession("policy.onnx"), gymnasium.make("CartPole-v1"), 0
    for seed in range(4):
        (observation, _), ends = env.reset(seed=seed), ()
        while not any(ends):
            observation, reward, *ends, _ = env.step(
                session.run(None, {"observation": observation[None]})[0][0]
            )
            total += reward
    assert total / 4 == rows(run)[-1]["eval/reward"] > 400


@pytest.mark.parametrize(("first", "second"), [("ars", "ppo"), slow("ars", "td3"), ("sac", "openes")])
def test_a_run_starts_from_the_other_familys_model_and_its_score(first, second):
    def made(method, steps):
        return (
            recipe("Track", steps, method) if method in ("ars", "openes") else tables("Track", method, steps)
        )

    source = train(made(first, 6), "source")
    hold = {"method.hold": 63} if second in SMALL else {}
    start = made(second, 6) | {"model": {"init": str(source)}}
    run = train(start, "run", hold | {"checkpoint.keep_every": 3})
    assert rows(run)[0]["eval/reward"] == rows(source)[-1]["eval/reward"] != rows(source)[0]["eval/reward"]
    before, held, after = (covey.load(run, step=step).weights for step in (0, 3, 6))
    assert (before == held).all() == bool(hold) and (held != after).any()
    assert (rows(run)[2]["eval/reward"] == rows(run)[0]["eval/reward"]) == bool(hold)


@pytest.mark.parametrize(
    ("method", "observations", "actions"),
    [
        ("ppo", "dict", "multidiscrete"),
        ("a2c", "scalar", "binary"),
        ("ppo", "discrete", "open"),
        ("ddpg", "matrix", "integer"),
    ],
)
def test_any_spaces_train(method, observations, actions):
    made = tables("Shaped", method, 40, observations=observations, actions=actions)
    first, *_, last = rows(train(made, "run", {"method.lr": 0.02, "eval.every": 0}))
    assert last["eval/reward"] > first["eval/reward"]


@pytest.mark.parametrize("method", ["ppo", "dqn"])
@pytest.mark.slow
def test_it_learns_from_pixels(method):
    changes = {"method.lr": 0.01, "model.conv": [[4, 4, 4]], "model.reference": 16, "eval.episodes": 16}
    assert rows(train(tables(f"{JAX_TOYS}:Lamp", method, 30), "run", changes))[-1]["eval/reward"] == 2


@pytest.mark.parametrize(
    ("task", "method", "changes", "message"),
    [
        ("gym:Pendulum-v1", "dqn", {}, 'needs one discrete action.*Box.*"sac", "td3".*model.bins = 9'),
        ("gym:CartPole-v1", "td3", {}, r'needs continuous actions.*Discrete\(2\). Use "dqn", "ppo"'),
        ("Shaped", "sac", {"task.args": {"observations": "scalar", "actions": "open"}}, "needs bounded"),
        ("Track", "sac", {"model.squash": False}, 'model.squash = true.*"td3" or "ppo"'),
        ("gym:Humanoid-v5", "td3", {"method.buffer": 10**9}, r"takes 2,6\d\d.\d GiB.*At most [\d,]+ fit"),
        ("Track", "ppo", {"method.envs": 10**6, "method.rollout": 10**6}, "smaller method.envs"),
        ("Track", "ppo", {"method.population": 4}, "not a setting of ppo"),
    ],
)
def test_what_cannot_work_is_refused_before_any_folder_is_made(task, method, changes, message):
    with pytest.raises(UsageError, match=message):
        train(tables(task, method), "run", changes)
    assert not Path("run").exists()


def test_a_model_of_another_shape_is_refused_with_both_shapes(run):
    with pytest.raises(
        UsageError, match=r"observations are Box\(\(2,\)\), but those of .* are Box\(\(3,\)\)"
    ):
        train(tables("gym:Pendulum-v1", "ppo") | {"model": {"init": str(run)}}, "other")
    with pytest.raises(UsageError, match="trains policies"):
        covey.maximize(sum, [0.0], "ppo")


def test_a_loss_that_turns_nan_stops_the_run_on_its_last_good_step():
    made = tables("jax:Pendulum-v1", "td3")
    with pytest.raises(RunError, match=r"At step 2 the loss .* NaN.*\nStep 1 is saved"):
        train(made, "run", {"method.lr": 1e30})
    assert_same_state("run", train(made, "good", {"budget.steps": 1}))


@pytest.mark.slow
def test_failures_are_counted_and_left_out_until_nothing_else_is_left(caplog):
    run = train(tables(f"{JAX_TOYS}:Target", "ppo", nan_above=0.9), "some")
    assert sum(row["train/failed"] for row in rows(run)[1:]) > 5 and "never sees the actions" in caplog.text
    assert all(np.isfinite(x).all() for x in leaves(run).values())
    with pytest.raises(RunError, match="For 5 steps up to step 5, every action failed"):
        train(tables(f"{JAX_TOYS}:Target", "ppo", nan_above=-2), "all")
    assert index("all")["row"]["step"] == 4


def test_a_run_that_cannot_learn_stays_finite_and_says_why(caplog):
    changes = {"method.hold": 126, "method.lr_schedule": {"shape": "linear", "final": 0, "steps": 5}}
    run = train(tables("Bandit", "a2c", constant=0.35), "run", changes)
    assert (
        "ends within method.hold = 126" in caplog.text and "At step 6 the learning rate is 0" in caplog.text
    )
    assert "every episode has earned the same reward, 0.35" in caplog.text
    assert all(np.isfinite(x).all() for x in leaves(run).values())


def test_the_normaliser_sees_what_was_acted_on_however_far_from_zero():
    run = train(tables(f"{JAX_TOYS}:Target", "a2c", 2, length=1, offset=1e6), "run", {"method.envs": 500})
    moments = covey.load(run).moments
    assert moments.seen == 7000
    assert moments.mean == pytest.approx([1e6] * 2, abs=0.1) and moments.std() == pytest.approx(
        [1, 1], rel=0.05
    )


def test_checkpoints_share_the_buffers_old_blocks_and_notice_damage(monkeypatch):
    monkeypatch.setattr("covey.rl.replay_store._BLOCK_BYTES", 300)
    run = train(tables("jax:Pendulum-v1", "ddpg"), "run", {"checkpoint.keep_every": 1})
    old, new = (run / "checkpoints" / f"step-00000{step}" for step in (5, 6))
    blocks = list(new.glob("state-replay-*"))
    shared = [file for file in blocks if (old / file.name).exists() and file.samefile(old / file.name)]
    assert len(blocks) > len(shared) >= len(blocks) / 2
    shutil.rmtree(old)
    assert sum(len(x) for key, x in checkpoint.load_state(new).items() if key.endswith(".reward")) == 70
    shared[0].write_bytes(b"")
    covey.load(run)
    with pytest.raises(UsageError, match="has changed since it was saved"):
        covey.resume(run, {"budget.steps": 7})


def test_defaults_follow_the_size_of_a_step_and_a_model_to_start_from():
    def resolved(**changes):
        return validate(loading.read({"task.name": "gym:Hopper-v5", "method.name": "ppo"} | changes))

    assert (resolved().budget.samples, resolved().eval.every) == (204_800, 10)
    short = resolved(**{"method.rollout": 5})
    assert (short.budget.samples, short.eval.every) == (200_000, 500)
    tuned = resolved(**{"model.init": "run", "method.hold": 0, "budget.steps": 0})
    assert (tuned.method.noise, tuned.method.hold, tuned.budget.samples) == (0.2, 0, None)


def test_the_example_learner_learns():
    made = {"task.name": "jax:CartPole-v1", "method.name": f"{EXAMPLE}:Reinforce", "budget.steps": 40}
    first, *_, last = rows(train(made, "run"))
    assert last["eval/reward"] > 300 > first["eval/reward"] and last["train/return"] > 0


def test_a_run_of_your_own_learner_on_a_gpu_is_scored_without_one():
    made = {"task.name": "gym:CartPole-v1", "method.name": f"{EXAMPLE}:Reinforce", "compute.workers": 1}
    run = train(made | {"budget.steps": 0, "eval.episodes": 2}, "run")
    saved = run / "recipe.toml"
    before, after = saved.read_text().split('device = "auto"')
    saved.write_text(f'{before}device = "cuda"{after}')
    assert covey.evaluate(run).reward == rows(run)[-1]["eval/reward"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def explore", "def explorer", "does not define explore"),
        (
            "        weights = ",
            "        weights = 1 if returns[0] else ",
            r"line \d+, in update\nJAX traces it",
        ),
        (', {"return": returns.mean()}', "", "must return the next state and a dict"),
        ('"return"', '"reward"', 'logs "reward", as Covey does'),
        ("(actor=actor)", "(own=returns)", "changed the layout"),
    ],
)
def test_a_mistake_in_a_learner_is_named_before_training(old, new, message):
    Path("mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(UsageError, match=message):
        train({"task.name": "jax:CartPole-v1", "method.name": "mine.py:Reinforce"}, "run")
