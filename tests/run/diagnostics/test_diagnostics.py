"""Each fault is built for real, and must be named within ten steps."""

import numpy as np
import pytest
from scipy.stats import spearmanr

import covey
import tiny
from covey.fitness import agreement
from covey.run.diagnostics.shared import no_signal
from runs import faults, recipe, slow, train

TEN = {"budget.steps": 10, "eval.every": 10, "method.population": 16}


@pytest.mark.parametrize(
    ("toy", "changes", "fault", "way_out"),
    [
        ("Track", {"method.sigma": 1e-5, "method.lr": 1e-5}, "sigma too small", "method.sigma = 1e-05"),
        ("Track", {"method.sigma": 30}, "sigma too large", "method.sigma = 30"),
        ("Track", {"method.lr": 0.6}, "lr too large", "method.lr"),
        ("Lottery", {"method.episodes": 8}, "no signal", "method.episodes"),
        ("Ledge", {"method.lr": 0}, "at the ceiling", "harder"),
        ("Twofaced", {}, "held-out reward falls", "--best"),
    ],
)
def test_a_control_fault_is_named_and_no_other(caplog, toy, changes, fault, way_out):
    found = faults(train(recipe(toy), "run", TEN | changes))
    assert [*found] == [fault]
    assert way_out in found[fault]["text"]
    assert caplog.messages == [found[fault]["text"]]


@pytest.mark.parametrize("method", ["ars", slow("openes")])
def test_a_healthy_run_is_quiet(caplog, method):
    changes = TEN | {"method.episodes": 4, "budget.steps": 60}
    assert not faults(train(recipe("Track", method=method), "run", changes))
    assert not caplog.messages


@pytest.mark.parametrize(
    ("game", "changes", "fault"),
    [
        ("Vowels", {"method.sigma": 1e-6, "method.lr": 1e-6}, "sigma too small"),
        ("Vowels", {"method.sigma": 10}, "sigma too large"),
        ("Vowels", {"method.lr": 2}, "lr too large"),
        ("Lottery", {"method.prompts": 4}, "no signal"),
        ("Easy", {}, "at the ceiling"),
        ("Vowels", {"task.max_tokens": 1}, "replies truncated"),
    ],
)
def test_a_language_fault_is_named(llama, game, changes, fault):
    assert fault in faults(train(tiny.recipe(llama, game), "run", TEN | changes))


@pytest.mark.parametrize(("after", "quiet"), [(0.45, False), (0.6, True)])
def test_a_run_that_has_learned_is_not_told_that_it_has_no_signal(after, quiet):
    rows = [{"step": step, "train/agreement": 0.0, "eval/stderr": 0.05} for step in range(11)]
    rows[0]["eval/reward"], rows[4]["eval/reward"] = 0.4, after
    assert (no_signal(rows, "prompts") is None) == quiet


def test_lost_reward_counts_against_sigma_only_where_the_model_had_something_to_lose():
    """An untrained Walker2d stands for a while, and every member that moves falls sooner."""
    changes = {"seed": 1, "budget.steps": 1, "eval.episodes": 8}
    assert not faults(train("walker2d-ars", "blank", changes))
    train("walker2d-ars", "start", changes | {"budget.steps": 0})
    assert "sigma too large" in faults(train("walker2d-ars", "next", changes | {"model.init": "start"}))


def test_a_floor_is_no_ceiling():
    assert "at the ceiling" not in faults(train(recipe("gym:Taxi-v4", 1), "run"))


def test_a_resumed_run_finds_the_same_and_says_it_once(caplog):
    straight = faults(train(recipe("Twofaced"), "straight", TEN))
    train(recipe("Twofaced"), "run", TEN | {"budget.steps": 3})
    resumed = faults(covey.resume("run", {"budget.steps": 10}, progress=False))
    assert resumed == straight
    caplog.clear()
    assert faults(covey.resume("run", {"budget.steps": 20}, progress=False)) == resumed
    assert not caplog.messages


def test_agreement_is_spearmans_correlation_between_the_halves():
    rewards = np.random.default_rng(0).integers(0, 4, (20, 2)).astype(float)
    assert agreement(rewards) == pytest.approx(spearmanr(*rewards.T).statistic)
    assert agreement(np.repeat(rewards[:, :1], 5, axis=1)) == pytest.approx(1)
    assert agreement(rewards[:, :1]) is agreement(np.ones((4, 4))) is None
