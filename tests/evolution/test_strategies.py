"""One suite that every strategy passes, then each method's rule against its paper."""

import numpy as np
import pytest
from scipy.stats import rankdata

from covey import catalog
from covey.evolution.search import Search
from runs import CONTROL_METHODS

every_strategy = pytest.mark.parametrize("name", CONTROL_METHODS)


def start(name, size, seed=0, mean=0.0, **settings):
    strategy = catalog.method_class(name)(name=name, **{"population": 16} | settings)
    return Search(strategy, np.full(size, mean, np.float32), seed)


def members(search, population=16):
    return search.members(np.arange(population)).astype(np.float64)


def distance(weights):
    return ((weights - 0.5) ** 2).mean(axis=-1)


@every_strategy
@pytest.mark.parametrize("size", [1, 2, 1000])
def test_it_climbs_a_sphere(name, size):
    search = start(name, size, population=64)
    for _ in range(300):
        search = search.told(-distance(members(search, 64)))
    assert distance(search.mean) < 0.25 / 10


@every_strategy
@pytest.mark.parametrize("level", [0.0, 0.35, np.nan])
def test_flat_fitness_moves_nothing(name, level):
    moving = start(name, 5, mean=1.0).told(np.arange(16.0))  # now it has momentum to lose
    fitness = np.full(16, level)
    fitness[::3] = sum([level / 7] * 7)
    after = moving.told(fitness)
    assert (after.mean == moving.mean).all()
    assert all(np.isfinite(leaf).all() for leaf in after.arrays().values())
    assert (members(after) != members(moving)).all()


@every_strategy
@pytest.mark.parametrize("failure", [np.nan, np.inf, -np.inf])
def test_a_failure_ranks_below_even_negative_fitness(name, failure):
    search = start(name, 50, population=2)
    failed, _ = members(search, 2)
    assert search.told(np.array([failure, -100.0])).mean @ failed < 0


@every_strategy
def test_small_differences_count_beside_a_large_reward(name):
    search, fitness = start(name, 5), np.random.default_rng(0).permutation(16) / 128
    np.testing.assert_allclose(search.told(fitness + 1e7).mean, search.told(fitness).mean, rtol=1e-4)


@every_strategy
def test_a_zero_learning_rate_is_honoured(name):
    assert (start(name, 5, mean=1.0, lr=0).told(np.arange(16.0)).mean == 1).all()


@every_strategy
def test_a_member_is_the_same_in_any_company(name):
    search = start(name, 37)
    assert (search.members(np.array([11, 3])) == members(search)[[11, 3]]).all()


@every_strategy
def test_members_are_mirrored_with_the_spread_sigma(name):
    population = members(start(name, 20_000, sigma=0.3))
    assert (population[::2] == -population[1::2]).all()
    np.testing.assert_allclose(population.std(axis=1), 0.3, rtol=0.03)


@every_strategy
def test_neighbouring_seeds_steps_and_pairs_share_no_noise(name):
    zero, one = start(name, 20_000, seed=0), start(name, 20_000, seed=1)
    draws = np.concatenate([members(search)[::2] for search in (zero, zero.told(np.zeros(16)), one)])
    assert abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.04


@every_strategy
def test_a_restored_search_goes_on_alike(name):
    fitness = np.random.default_rng(0).normal(size=16)
    search = start(name, 5).told(fitness)
    twin = start(name, 5).restored(search.arrays())
    np.testing.assert_equal(twin.told(fitness).arrays(), search.told(fitness).arrays())


def test_ars_takes_the_papers_step():
    search = start("ars", 7, sigma=0.5, lr=0.1, elite_fraction=3 / 8)
    fitness = np.random.default_rng(1).normal(size=16)
    plus, minus, directions = fitness[::2], fitness[1::2], members(search)[::2] / 0.5
    top = np.argsort(np.maximum(plus, minus))[-3:]
    step = 0.1 / (3 * np.std([plus[top], minus[top]])) * (plus - minus)[top] @ directions[top]
    np.testing.assert_allclose(search.told(fitness).mean, step, rtol=1e-5)


def test_ars_stays_put_when_only_discarded_directions_differ():
    fitness = np.array([500.0] * 12 + [10, 20, 30, 40])
    assert (start("ars", 3, elite_fraction=0.25).told(fitness).mean == 0).all()


@pytest.mark.parametrize("l2", [0.0, 0.05])
def test_openes_is_adam_on_ranks(l2):
    search = start("openes", 7, mean=1.0, sigma=0.5, lr=0.1, l2=l2)
    mean, first, second, rng = np.ones(7), 0, 0, np.random.default_rng(2)
    for t in (1, 2, 3):
        fitness = rng.integers(5, size=16).astype(float)
        ranks = (rankdata(fitness) - 1) / 15 - 0.5
        gradient = l2 * mean - ranks @ (members(search) - search.mean) / 0.5 / 16
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        mean = mean - 0.1 * first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
        search = search.told(fitness)
        np.testing.assert_allclose(search.mean, mean, rtol=1e-4)
