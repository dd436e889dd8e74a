"""ERL and CEM-RL through their trainer and the loop."""

from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest

import covey
from covey import RunError
from covey.hybrid.shared_replay.cem_rl import CemRl
from covey.rl.learners.ddpg import Ddpg
from hybrids import TARGET, TD3, tables, trainer_for
from runs import assert_same_state, index, leaves, rows, slow, timeless, train


@pytest.mark.parametrize(("task", "method"), [("Track", "erl"), slow(TARGET, "cem-rl")])
def test_a_resumed_run_is_the_same_run_whatever_is_evaluated_and_on_any_workers(task, method):
    whole = train(tables(task, method, 8), "whole")
    parts = train(tables(task, method, 3), "parts", {"eval.every": 1})
    covey.resume(parts, {"budget.steps": 8, "eval.every": 2, "compute.workers": 2}, progress=False)
    assert_same_state(whole, parts)
    assert timeless(whole)[4:] == timeless(parts)[4:]
    covey.export(whole, Path("policy.onnx"))
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": np.ones((1, 2), "f")})
    assert action[0] == pytest.approx(covey.load(whole).act(np.ones(2)), abs=1e-6)


@pytest.mark.parametrize(
    ("method", "strategy"), [("erl", {"mutation": "additive"}), ("cem-rl", {"floor": 0})]
)
def test_rl_leads_a_search_too_narrow_to_move_and_nothing_is_compiled_twice(method, strategy, caplog):
    narrow = strategy | {"sigma": 1e-6}
    made = tables(TARGET, method, strategy=narrow, learner=TD3 | {"lr": 0.01, "discount": 0, "buffer": 999})
    with trainer_for(made) as trainer, jax.log_compiles():
        caplog.clear()
        history = [trainer.step() for _ in range(150)]
        assert "ompil" not in caplog.text
        assert trainer.model().act(np.zeros(2)) == pytest.approx(0.5, abs=0.25)
    updates, samples = ([row[key] for row in history] for key in ("train/updates", "samples"))
    assert updates[2:] == samples[1:-1] and len(set(updates)) > 4
    elites = [row["train/rl_elites"] for row in history if row["train/updates"]]
    offered = len(elites) * (1 if method == "erl" else 2)
    assert 0 < history[-1]["train/rl_elite_rate"] == sum(elites) / offered


def test_fixed_updates_and_rarer_injections():
    history = rows(train(tables("Track", "erl", updates=7, inject_every=2), "run"))[1:]
    assert [row["train/updates"] for row in history] == [0, 7, 7, 7, 7, 7]
    assert [row["step"] for row in history if "train/rl_reward" in row] == [3, 5]


@pytest.mark.parametrize("task", ["gym:Pendulum-v1", "jax:Pendulum-v1"])
def test_the_buffer_holds_every_step_that_was_played(task):
    run = train(tables(task, "erl", 1, learner=TD3 | {"buffer": 2000}), "run")
    kept = {key.split(".")[-1]: x for key, x in leaves(run).items() if key.startswith("replay.0.")}
    assert len(kept["reward"]) == rows(run)[1]["samples"] == 1000
    assert kept["reward"][:800].sum() / 4 == pytest.approx(rows(run)[1]["train/reward"], rel=1e-5)
    assert (
        kept["truncated"].nonzero()[0].tolist() == [199, 399, 599, 799, 999] and not kept["terminated"].any()
    )
    (cosine, sine, speed), torque = kept["observation"].T, 2 * kept["action"][:, 0]
    cost = np.arctan2(sine, cosine) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    following = np.clip(speed + (15 * sine + 3 * torque) * 0.05, -8, 8)
    assert kept["reward"] == pytest.approx(-cost, abs=1e-3)
    assert kept["next_observation"][:, 2] == pytest.approx(following, abs=1e-4)


def test_an_actor_that_diverges_harms_neither_the_critic_nor_the_others(monkeypatch):
    trained = CemRl.train_actors

    def one_lost(method, learner, state, members, repeat):
        return trained(method, learner, state, members.at[0].set(np.nan), repeat)

    monkeypatch.setattr(CemRl, "train_actors", one_lost)
    run = train(tables("Track", "cem-rl", updates=4, strategy="openes"), "run")
    row = rows(run)[-1]
    assert (row["train/diverged"], row["train/updates"], row["train/failed"]) == (1, 4, 0)
    assert row["train/critic_loss"] > 0 and all(np.isfinite(x).all() for x in leaves(run).values())


def test_the_critics_learn_from_member_batch_samples_under_each_actor(monkeypatch):
    step, sizes = Ddpg.critic_step, set()

    def noted(learner, state, batch, actions):
        sizes.add(len(actions))
        return step(learner, state, batch, actions)

    monkeypatch.setattr(Ddpg, "critic_step", noted)
    train(tables("Track", "cem-rl", 1, rl_members=2, member_batch=7), "run")
    assert 14 in sizes


def test_updates_that_diverge_are_thrown_away_until_there_is_no_hope():
    with pytest.raises(RunError, match=r"For 5 steps up to step \d, RL's loss .* lower method.learner.lr"):
        train(tables("Track", "erl", 20), "run", {"method.learner.lr": 1e30})
    assert [index("run")["row"][f"train/{key}"] for key in ("diverged", "updates")] == [1, 0]
    assert all(np.isfinite(x).all() for x in leaves("run").values())


def test_episodes_that_fail_stay_out_of_the_buffer():
    made = tables(TARGET, "cem-rl", args={"nan_above": 0.3}, strategy={"sigma": 0.2})
    run = train(made, "run")
    assert sum(row["train/failed"] for row in rows(run)[1:]) > 0
    assert all(np.isfinite(x).all() for x in leaves(run).values())
    assert 0 < leaves(run)["replay.total"] < rows(run)[-1]["samples"]
