"""PBT through its trainer and the loop."""

from pathlib import Path

import jax
import numpy as np
import pytest

import covey
from covey import RunError, UsageError, seeds
from covey.control.host.pool import WorkerPool
from hybrids import PPO, TARGET, TD3, tables, trainer_for
from runs import ROOT, assert_same_state, leaves, rows, slow, timeless, train

ES = {"name": "openes", "population": 4}


def column(row, name):
    return np.array([row[f"member/{member}/{name}"] for member in range(4)], float)


@pytest.mark.parametrize(
    ("task", "method", "learner"),
    [
        slow("Track", "pbt", PPO),
        slow(TARGET, "pbt-cso", TD3 | {"envs": 2, "rollout": 4}),
        ("Track", "pbt-cso", ES),
        slow(TARGET, "pbt", ES),
    ],
)
def test_a_resumed_run_is_the_same_run_whatever_is_evaluated(task, method, learner):
    changes = {"compute.workers": 2}
    whole = train(tables(task, method, 7, learner=learner), "whole", changes)
    parts = train(tables(task, method, 3, learner=learner), "parts", changes | {"eval.every": 1})
    covey.resume(parts, {"budget.steps": 7, "eval.every": 2}, progress=False)
    assert_same_state(whole, parts)
    assert timeless(whole)[4:] == timeless(parts)[4:]
    assert (column(rows(whole)[4], "parent") != range(4)).any()


def test_a_resumed_run_remembers_how_long_a_member_has_trailed():
    made = tables("Track", "pbt-cso", 12, learner=ES, interval=1, episodes=8, patience=3)
    whole = train(made, "whole")
    parents = [column(row, "parent") for row in rows(whole)[1:]]
    first = next(step for step, x in enumerate(parents, 1) if (x != range(4)).any())
    assert first >= 3
    parts = train(made, "parts", {"budget.steps": first - 1})
    covey.resume(parts, {"budget.steps": 12}, progress=False)
    assert_same_state(whole, parts)


def test_a_copy_takes_the_whole_training_state_and_nothing_is_compiled_twice(caplog):
    with trainer_for(tables(TARGET, "pbt")) as trainer, jax.log_compiles():
        caplog.clear()
        *_, row = (trainer.step() for _ in range(4))
        assert "ompil" not in caplog.text
        state, model = trainer.state(), trainer.model()
    parents, fitness = column(row, "parent").astype(int), column(row, "fitness")
    assert row["train/best"] == fitness.argmax() == parents[fitness.argmin()]
    assert (model.weights == state["members.weights"][fitness.argmax()]).all()
    assert len(np.unique(state["members.weights"], axis=0)) == 3
    learner = [x for key, x in state.items() if key.startswith("learner")]
    assert len(learner) > 10 and all((x == x[parents]).all() for x in learner)


@pytest.mark.slow
def test_members_train_alike_in_chunks_and_on_several_devices():
    one = train(tables(TARGET, "pbt", 2), "one")
    other = train(tables(TARGET, "pbt", 2), "other", {"compute.workers": 2, "compute.chunk": 2})
    assert leaves(one)["members.weights"] == pytest.approx(leaves(other)["members.weights"], abs=1e-5)


def test_selection_finds_the_one_useful_rate_and_the_baseline_keeps_its_members():
    changes = {"method.search.lr": [1e-6, 0.03], "eval.every": 0}
    chosen, baseline = (
        rows(train(tables(TARGET, "pbt", 24, selection=on), str(on), changes)) for on in (True, False)
    )
    assert (column(baseline[-1], "lr") == column(chosen[1], "lr")).all()
    assert all((column(row, "parent") == range(4)).all() for row in baseline[2::2])
    assert column(chosen[-1], "lr").min() > 10 * column(chosen[1], "lr").min()
    assert chosen[-1]["train/reward"] > baseline[-1]["train/reward"]
    assert chosen[-1]["eval/reward"] > chosen[0]["eval/reward"]


def test_selection_never_plays_an_episode_of_the_evaluation(monkeypatch):
    played, population_evaluator = [], WorkerPool.population_evaluator

    def watched(*arguments):
        play = population_evaluator(*arguments)
        return lambda policy, weights, starts: played.extend(starts) or play(policy, weights, starts)

    monkeypatch.setattr(WorkerPool, "population_evaluator", watched)
    train(tables("Track", "pbt"), "run")
    assert len(set(played)) == 6 and not set(played) & set(seeds.evaluation_seeds(0, 100_000))


@pytest.mark.slow
def test_a_member_that_diverges_is_replaced_and_counted(caplog):
    made = tables(TARGET, "pbt", 4, selection=False, learner=TD3 | {"envs": 2, "rollout": 8})
    run = train(made, "run", {"method.search.lr": [1e-30, 1e30]})
    row = rows(run)[1]
    wild = column(row, "lr") > 1e6
    assert 0 < row["train/diverged"] == wild.sum() and not wild[column(row, "parent").astype(int)].any()
    assert rows(run)[-1]["train/diverged"] == 0 and "They were replaced" in caplog.text
    assert all(np.isfinite(x).all() for x in leaves(run).values())
    with pytest.raises(RunError, match="At step 1 every member's loss"):
        train(made, "all", {"method.search.lr": [1e29, 1e30]})


def test_when_the_best_diverges_the_next_best_takes_its_place(monkeypatch):
    with trainer_for(tables(TARGET, "pbt", selection=False)) as trainer:
        *_, row = (trainer.step() for _ in range(2))
        *_, second, best = column(row, "fitness").argsort()
        step, finite = trainer._members.step, np.arange(4) != best
        monkeypatch.setattr(trainer._members, "step", lambda *x: step(*x)._replace(finite=finite))
        row = trainer.step()
    assert row["train/best"] == row[f"member/{best}/parent"] == second != finite.argmax()


def test_failures_are_no_divergence_and_stop_the_run_only_if_they_last(caplog):
    changes = {"method.interval": 50, "method.learner.hold": 999}
    with pytest.raises(RunError, match="For 5 steps up to step 5, every action of every member failed"):
        train(tables(TARGET, "pbt", args={"nan_above": -2}), "run", changes)
    assert rows("run")[-1]["train/diverged"] == 0 < rows("run")[-1]["train/failed"]
    assert all(np.isfinite(x).all() for key, x in leaves("run").items() if key.startswith("learner"))
    assert "before the first selection" in caplog.text and "method.learner.hold = 999" in caplog.text


@pytest.mark.slow
def test_a_rule_of_ones_own_is_one_function():
    example = ROOT / "examples/follow_the_leader.py"
    row = rows(train(tables(TARGET, f"{example}:FollowTheLeader", 2), "run"))[-1]
    assert (column(row, "parent") == column(row, "fitness").argmax()).all()
    Path("rule.py").write_text(example.read_text().replace("return roster", "return None"))
    with pytest.raises(UsageError, match="select must return its roster"):
        train(tables(TARGET, "rule.py:FollowTheLeader"), "other")
