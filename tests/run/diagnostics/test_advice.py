"""No advice goes against what the run has seen."""

import pytest

import tiny
from covey.run import sigma_search
from covey.run.diagnostics import language
from covey.run.diagnostics.control_es import of_es
from runs import faults, recipe, rows, train

CONTROL = of_es(blank=True, scaleless=False, shift=0, most_sigma=None)
TEN = {"budget.steps": 10, "eval.every": 10, "method.population": 16}
MODEL = {"step": 0, "eval/reward": 0.5, "eval/stderr": 0.01, "eval/episodes": 16, "eval/exact": None}
STEP = {"reward": 0.5, "max": 0.6, "std": 0.1, "sigma": 0.1, "flat": 0, "variety": 0.5, "scatter": 0.1}


def history(steps, trials=(), **figures):
    """A run whose probe, if any, tried `trials` of (sigma, spread, collapsed) and chose 0.1."""
    made = [{"step": n + 1} | {f"train/{k}": x for k, x in (STEP | figures).items()} for n in range(steps)]
    if trials:
        tried = [
            sigma_search.SigmaTrial(sigma, 0.5, 0.5, std, collapsed, 1) for sigma, std, collapsed in trials
        ]
        made[0] |= sigma_search.row(tried, type("Method", (), {"sigma": 0.1, "lr": 0.05}))
    return [MODEL, *made]


LARGER_COLLAPSED = [(0.025, 0.1, False), (0.1, 0.2, False), (0.4, 0.3, True)]
SMALLER_ALIKE = [(0.006, 0, False), (0.025, 0, False), (0.1, 0.2, True)]


@pytest.mark.parametrize(
    ("check", "steps", "figures", "trials", "advice"),
    [
        (CONTROL["no signal"], 10, {"agreement": 0}, LARGER_COLLAPSED, "larger method.sigma"),
        (language.ES["no signal"], 10, {"agreement": 0}, LARGER_COLLAPSED, "larger method.sigma"),
        (CONTROL["flat rewards"], 1, {"flat": 1}, LARGER_COLLAPSED, "larger method.sigma"),
        (CONTROL["sigma too small"], 1, {"reach": 0.001}, LARGER_COLLAPSED, "ten times as much"),
        (language.ES["sigma too small"], 1, {"variety": 0}, LARGER_COLLAPSED, "ten times as much"),
        (CONTROL["sigma too large"], 1, {"reach": 0.95}, SMALLER_ALIKE, "a tenth of it"),
        (language.ES["sigma too large"], 3, {"scatter": 1}, SMALLER_ALIKE, "a tenth of it"),
        (CONTROL["sigma too large"], 1, {"reach": 0.95}, LARGER_COLLAPSED, '"auto"'),
    ],
)
def test_what_the_probe_has_tried_is_not_advised(check, steps, figures, trials, advice):
    assert advice in check(history(steps, **figures))
    assert advice not in (check(history(steps, trials, **figures)) or "")


def test_a_sigma_that_has_grown_until_members_tie_is_not_to_be_raised():
    *earlier, last = history(3, flat=1)
    assert "method.sigma" not in CONTROL["flat rewards"]([*earlier, last | {"train/sigma": 3.0}])


def test_a_run_with_no_signal_after_a_probe_is_advised_more_episodes():
    run = train(recipe("Lottery"), "run", TEN | {"method.episodes": 8, "method.sigma": "auto"})
    assert sigma_search.tried(rows(run)[1])[-1]["collapsed"]
    text = faults(run)["no signal"]["text"]
    assert "method.episodes" in text and "sigma" not in text


def test_a_sigma_that_drives_actions_to_their_limits_is_not_to_be_raised():
    found = faults(train(recipe("Lottery"), "run", TEN | {"method.episodes": 8, "method.sigma": 3}))
    assert "sigma" not in found["no signal"]["text"]


def test_sigma_is_not_blamed_where_it_changes_no_action():
    """A linear policy of zeros takes its largest output, whatever the scale of the noise."""
    found = faults(train(recipe("gym:MountainCar-v0", 1), "run", {"task.args.max_episode_steps": 5}))
    assert [*found] == ["flat rewards"] and "sigma" not in found["flat rewards"]["text"]


def test_a_shift_is_blamed_only_where_it_made_the_members_tie():
    shifted = faults(train(recipe("Survivor", 1), "shifted", {"method.shift": 0.1}))
    constant = faults(train(recipe("Bandit", 1, constant=0.35), "constant"))
    assert "method.shift = 0" in shifted["flat rewards"]["text"]
    assert "shift" not in constant["flat rewards"]["text"]


def test_a_model_that_the_updates_broke_is_told_to_lower_lr():
    broken = history(1) + history(4, scatter=1)[2:]
    assert "a third of method.lr" in language.ES["sigma too large"](broken)


def test_dapo_does_not_blame_lr_before_any_update(llama):
    changes = {"method.temperature": 0.01, "task.max_tokens": 1}
    text = faults(train(tiny.recipe(llama, method="dapo", steps=1), "run", changes))["no update"]["text"]
    assert "higher method.temperature" in text and "method.lr" not in text


def test_the_probe_does_not_fall_back_on_a_sigma_that_lost_the_reward():
    def run_trial(sigma):  # members are all alike, and earn nothing from 0.2 up
        return sigma_search.SigmaTrial(sigma, float(sigma < 0.2), float(sigma < 0.2), 0.0, False, 1)

    assert sigma_search.search_sigma(run_trial, 1.0, 8)[1] < 0.2


@pytest.mark.parametrize(
    ("model", "figures", "found"),
    [
        (0, {"flat": 1}, True),
        (0, {"qualified": 0}, True),
        (0, {"qualified": 1}, False),
        (0, {"flat": 1, "reward": 0.5}, False),
        (0, {"flat": 1, "exact": 1}, False),
        (0.5, {"flat": 1}, False),
    ],
)
def test_sft_is_advised_only_where_neither_the_model_nor_any_reply_earns_anything(model, figures, found):
    row = {f"train/{key}": x for key, x in ({"reward": 0, "exact": 0} | figures).items()}
    made = [MODEL | {"eval/reward": model}, *(row | {"step": step} for step in (1, 2, 3))]
    assert bool(language.no_reward(made, lambda: "Try sft.")) == found
