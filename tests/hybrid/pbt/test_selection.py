"""The rules of PBT and PBT-CSO, and the space that settings move in."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.hybrid.pbt.pbt import Roster
from covey.hybrid.pbt.search_space import DEFAULTS, HyperparameterSpace
from hybrids import method_of

WIDE = {"lr": [1e-9, 1.0], "discount": [0.01, 1 - 1e-9]}


def selected(method, fitness, seed=0, velocity=0.0):
    """Select among members whose discount and lr, the two columns, are far from the ends of their ranges."""
    rng, count = np.random.default_rng(seed), len(fitness)
    settings = np.column_stack([rng.uniform(0.9, 0.99, count), rng.uniform(1e-4, 1e-3, count)])
    roster = Roster(np.arange(count), settings.copy(), np.full(settings.shape, velocity))
    return settings, method.select(roster, np.array(fitness, float), rng)


@given(st.permutations(range(10)), st.integers(0, 99))
def test_the_worst_fifth_copy_the_best_fifth_and_perturb_each_setting(fitness, seed):
    before, after = selected(method_of("pbt", population=10, search=WIDE), fitness, seed)
    fitness = np.array(fitness)
    worst = fitness < 2
    assert (after.parents[~worst] == np.arange(10)[~worst]).all()
    assert (after.settings[~worst] == before[~worst]).all() and (fitness[after.parents[worst]] >= 8).all()
    old, new = before[after.parents[worst]], after.settings[worst]
    factors = np.column_stack([np.log(1 - new[:, 0]) / np.log(1 - old[:, 0]), new[:, 1] / old[:, 1]])
    assert (abs(factors - 1) <= 0.2).all() and len(set(factors.ravel())) == 4


@given(st.permutations(range(6)), st.integers(0, 99))
def test_in_disjoint_pairs_the_loser_flies_toward_the_winner(fitness, seed):
    method = method_of("pbt-cso", population=6, search=WIDE)
    before, after = selected(method, fitness, seed)
    (losers,) = (after.parents != np.arange(6)).nonzero()
    winners, fitness = after.parents[losers], np.array(fitness)
    assert sorted([*losers, *winners]) == list(range(6)) and (fitness[winners] > fitness[losers]).all()
    assert (after.settings[winners] == before[winners]).all() and not after.velocity[winners].any()

    def scaled(x):
        return np.column_stack([-np.log(1 - x[:, 0]), np.log(x[:, 1])])

    moved = scaled(after.settings[losers]) - scaled(before[losers])
    assert moved == pytest.approx(after.velocity[losers])
    shares = moved / (scaled(before[winners]) - scaled(before[losers]))
    assert ((shares > 0) & (shares < 1)).all() and len(set(shares.ravel())) == 6
    kept = selected(method, fitness, seed, velocity=0.01)[1].velocity[losers] - after.velocity[losers]
    assert ((kept > 0) & (kept < 0.01)).all()


@pytest.mark.parametrize("name", ["pbt", "pbt-cso"])
def test_a_tie_replaces_nobody_and_a_failure_is_replaced_even_among_two(name):
    method = method_of(name, population=2, search=WIDE)
    before, after = selected(method, [500, 500])
    assert after.parents.tolist() == [0, 1] and (after.settings == before).all()
    assert selected(method, [-np.inf, -1e9])[1].parents.tolist() == [1, 1]


def test_draws_are_even_on_each_settings_own_scale():
    space = HyperparameterSpace(
        {"lr": (1e-6, 1e-2), "discount": (0.9, 0.999), "entropy": (0, 1), "gae_lambda": (0.8, 1)}
    )
    medians = np.median(space.drawn(20_000, np.random.default_rng(0)), axis=0)
    assert medians == pytest.approx([1e-4, 0.99, 0.5, 0.9], rel=0.1) and abs(medians[1] - 0.99) < 1e-3
    assert space.multiplied(np.array([[1e-2, 0.999, 1, 1]]), np.full((1, 4), 1.2)).tolist() == [
        [1e-2, 0.999, 1, 1]
    ]


@pytest.mark.parametrize("learner", DEFAULTS)
def test_each_learner_has_a_space_without_the_settings_that_are_given(learner):
    search = method_of("pbt", learner={"name": learner, "lr": 1e-3}).search
    assert search == {key: x for key, x in DEFAULTS[learner].items() if key != "lr"}
