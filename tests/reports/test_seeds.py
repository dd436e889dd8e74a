"""Aggregates over seeds, their curves, and times to a score."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from covey.reports import output, runs, tables
from covey.reports.aggregates import interquartile_mean, median
from covey.reports.curves import curve
from covey.reports.groups import compare
from covey.reports.time_to_score import target
from covey.sweeps.results import results
from runs import rows
from variants import edit_recipe, evaluated, relog, variant


def compared():
    (comparison,) = compare(runs.read([Path("many")]))
    return comparison


def first_row(table):
    return dict(zip(table[0], table[1], strict=True))


@pytest.mark.parametrize("count", [1, 4, 5, 8, 11, 30])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(median, np.median), (interquartile_mean, partial(stats.trim_mean, proportiontocut=0.25))],
)
def test_aggregates_and_their_intervals_are_scipys(ours, theirs, count):
    scores = np.random.default_rng(count).lognormal(size=count)
    value, *interval = ours(scores)
    assert value == pytest.approx(theirs(scores))
    if count < 5:
        assert np.isnan(interval).all()
        return
    resampled = stats.bootstrap((scores,), theirs, n_resamples=20_000, method="percentile", random_state=1)
    bounds = np.percentile(resampled.bootstrap_distribution, [[2, 3], [97, 98]])
    for end, (least, most) in zip(interval, bounds, strict=True):
        assert least - 1e-9 <= end <= most + 1e-9
    assert ours(scores[::-1]) == ours(scores)


def test_a_sweep_prints_few_seeds_and_aggregates_many(run):
    for seed, reward in enumerate([212, -76, 217]):
        variant(run, f"few{seed}", reward, seed=seed)
    for seed, reward in enumerate([10, 20, 30, 70, -500]):
        variant(run, f"more{seed}", reward, seed=seed, sigma=0.2)
    _, _, few, more, _ = results(Path("many"), [x.name for x in Path("many").iterdir()], {}).splitlines()
    assert "117.7" in few and "212.0, -76.0, 217.0" in few and not {"±", "["} & set(few)
    assert "20.0 [" in more and "20.0 [-500.0 to 70.0]" in more and "10.0, " not in more


@pytest.mark.parametrize(("against", "scale"), [("step", 1), ("samples", 1000), ("seconds", 10)])
def test_seeds_that_were_evaluated_at_other_steps_keep_their_own_curves(run, against, scale):
    evaluated(run, "a", {0: 0, 2: 8, 6: 12})
    edit_recipe(evaluated(run, "b", {0: 0, 3: 3, 6: 6}, seed=1), "[eval]", "[eval]\nsamples = 3000")
    edit_recipe(evaluated(run, "killed", {0: 0, 1: 99}, seed=2), "[eval]", "[eval]\nminutes = 0.1")
    comparison = compared()
    assert ([group.label for group in comparison.groups], comparison.warnings()) == (["ars"], [])
    *seeds, line = curve("", comparison.groups, "eval/reward", against)["data"]
    assert [(x["name"], x["y"], x["line"]["dash"]) for x in seeds] == [
        ("ars, seed 0", [0, 8, 12], "solid"),
        ("ars, seed 1", [0, 3, 6], "solid"),
        ("ars, seed 2", [0, 99], "dot"),
    ]
    assert (line["x"], line["y"]) == ([scale * step for step in (0, 2, 3, 6)], [0, 5, 6, 9])


def test_the_curve_of_enough_seeds_ends_at_the_tables_iqm_and_has_a_band(run):
    for seed, reward in enumerate([1, 2, 3, 7, 1000]):
        evaluated(run, str(seed), {0: 0, 6: reward}, seed=seed)
    band, *seeds, line = curve("", compared().groups, "eval/reward")["data"]
    assert (len(seeds), line["y"]) == (5, [0, 4])
    assert band["y"][0] == band["y"][3] == 0 and 1 <= band["y"][1] < 4 < band["y"][2] <= 1000


def test_runs_that_never_reach_the_score_count_even_if_they_were_killed(run):
    evaluated(run, "early", {0: 0, 2: 5, 4: 1, 6: 9})
    evaluated(run, "late", {0: 0, 3: 4.9, 6: 7}, seed=1)
    evaluated(run, "killed", {0: 0, 1: 2}, seed=2)
    assert tables.times_to_score(compared(), 5)[1] == [
        "ars",
        "2 of 3",
        "60.0",
        "20.0; 60.0; not reached in 10.0",
        "6,000",
        "2,000; 6,000; not reached in 1,000",
    ]
    assert tables.times_to_score(compared(), 8)[1][1:3] == ["1 of 3", "not reached"]
    for seed in (3, 4):
        evaluated(run, str(seed), {0: 0, 1: 5, 6: 5}, seed=seed)
    assert first_row(tables.times_to_score(compared(), 5))["median seconds"] == "20.0 [10.0 to not reached]"


def test_an_evaluation_with_failed_episodes_reaches_no_score(run):
    copy = evaluated(run, "a", {0: 0, 2: 9, 6: 5})
    relog(copy, [row | {"eval/failed": int(row["step"] == 2)} for row in rows(copy)])
    assert first_row(tables.times_to_score(compared(), 5))["median samples"] == "6,000"


def test_the_score_is_the_given_one_or_the_budgets_or_near_the_leaders(run):
    copy = evaluated(run, "a", {0: -100, 6: 100})
    assert (target(compared(), None).score, target(compared(), 0).score) == (80, 0)
    assert "Time to" not in results(Path("many"), ["a"], {})
    edit_recipe(copy, "[budget]", "[budget]\nreward = 50")
    assert target(compared(), None).score == 50
    assert "Time to a reward of 50\n" in results(Path("many"), ["a"], {})
    assert output.write([copy], Path("report.csv"), score=100) == []
    (note,) = output.write([copy], Path("report.csv"), score=101)
    assert "budget.reward stopped 1 of the runs" in note


def test_settings_that_only_one_method_has_are_folded_unless_they_were_varied(run):
    for name, clip in ("a", 1), ("b", 2):
        other = variant(run, name, clip, population=16)
        edit_recipe(other, 'name = "ars"', f'name = "other"\nclip = {clip}\nepochs = 4')
    variant(run, "c", 0)
    comparison = compared()
    assert set(tables.settings(comparison)[0]) == {"", "method.name", "method.population", "method.clip"}
    assert tables.method_settings(comparison)[1:] == [["other", "method.epochs", "4"]]
