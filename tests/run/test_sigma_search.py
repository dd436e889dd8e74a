import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
import tiny
from covey import UsageError
from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run import sigma_search
from runs import assert_same_state, recipe, rows, slow, timeless, train

AUTO = {"method.sigma": "auto"}


def method(source, overrides):
    return validate(loading.override(loading.read(source), overrides)).tables()["method"]


@given(st.floats(-6.9, 6.9))
def test_the_ladder_closes_in_on_the_largest_sound_sigma(height):
    def run_trial(sigma):  # equal trials would say that sigma makes no difference
        return sigma_search.SigmaTrial(sigma, 0.0, 1e-6 * sigma, 1.0, math.log2(sigma) > height, 1)

    trials, chosen = sigma_search.search_sigma(run_trial, 1.0, 8)
    assert len({trial.sigma for trial in trials}) == 8
    assert 0 <= height - math.log2(chosen) <= 1


@pytest.mark.parametrize("width", [0.002, 0.3])
def test_sigma_suits_the_task_and_the_run_learns(width):
    _, first, *_, last = rows(
        train(recipe("Narrow", 15, width=width), "run", AUTO | {"method.population": 16})
    )
    assert width / 8 < first["probe/sigma"] < 4 * width
    assert last["train/sigma"] == pytest.approx(first["probe/sigma"])
    assert last["eval/reward"] > 0.8


def test_the_probe_is_shown_and_costs_four_steps_that_are_counted(capsys):
    run = covey.train(recipe("Bandit", 2, length=3), AUTO | {"method.population": 32}, out="run")
    start, first, second = rows(run)
    assert (start["samples"], first["samples"], second["samples"]) == (0, 5 * 32 * 3, 6 * 32 * 3)
    assert first["probe/lr"] / first["probe/sigma"] == pytest.approx(0.02 / 0.03, rel=0.01)
    assert f"The probe chose method.sigma = {first['probe/sigma']:.3g}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "name"), [("Track", "openes"), slow("Track", "snes"), ("jax:Pendulum-v1", "ars")]
)
def test_it_resumes_as_a_run_with_the_chosen_settings(task, name):
    train(recipe(task, 2, name), "run", AUTO)
    run = train(recipe(task, 4, name), "run", AUTO)
    chosen = {f"method.{key}": rows(run)[1][f"probe/{key}"] for key in ("sigma", "lr")}
    by_hand = train(recipe(task, 4, name), "by-hand", chosen)
    np.testing.assert_equal(covey.load(run).weights, covey.load(by_hand).weights)
    assert (chosen["method.lr"] == 1) == (name == "snes")  # whose lr is relative to sigma


def test_a_language_run_resumes_with_its_choice(llama):
    straight = train(tiny.recipe(llama, steps=3), "straight", AUTO)
    train(tiny.recipe(llama, steps=1), "run", AUTO)
    assert_same_state(covey.resume("run", {"budget.steps": 3}, progress=False), straight)
    assert rows("run")[3]["train/sigma"] == rows("run")[1]["probe/sigma"]


def test_with_nothing_to_go_by_it_keeps_the_default_and_says_so(capsys):
    run = covey.train(recipe("Bandit", 1, constant=0.35), AUTO, out="run")
    assert timeless(run)[1]["train/sigma"] == pytest.approx(0.03)
    assert "found no sigma" in capsys.readouterr().err


def test_where_sigma_makes_no_difference_it_keeps_the_default_and_stops_early(capsys):
    first = rows(
        covey.train({"task.name": "gym:CartPole-v1", "method.name": "ars", "budget.steps": 1}, out="run")
    )[1]
    assert first["probe/sigma"] == 0.03 and "probe/2/sigma" not in first
    assert "sigma makes no difference" in capsys.readouterr().err


def test_lr_follows_sigma_unless_it_is_set_beside_it():
    assert method("hopper-ars", {"method.sigma": "Auto"})["lr"] == "auto"
    assert method("hopper-ars", AUTO | {"method.lr": 0.5})["lr"] == 0.5
    assert method("hopper-ars", {"method.sigma": 0.3, "method.lr": "auto"})["lr"] == 0.2


def test_it_is_the_default_of_ars_unless_lr_is_set():
    bare = {"task.name": "gym:Hopper-v5", "method.name": "ars"}
    assert (method(bare, {})["sigma"], method(bare, {"method.lr": 0.01})["sigma"]) == ("auto", 0.03)


def test_a_hybrid_refuses_it():
    with pytest.raises(UsageError, match="Outside a hybrid"):
        method("pendulum-cem-rl", {"method.strategy.sigma": "auto"})
