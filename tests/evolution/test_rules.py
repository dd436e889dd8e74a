"""Each method's rule against an independent reference: pycma, or the paper's formula on the members."""

import cma
import jax
import numpy as np
import pytest
from scipy.stats import rankdata

import covey
from covey.fitness import by_rank, log_weights
from searches import members, start, strategy

HISTORY = np.random.default_rng(3).normal(size=(3, 16))


def best_first(search, fitness):
    return members(search)[np.argsort(-fitness)]


def normalised(weights):
    return weights / weights.sum()


def test_ties_share_their_places_weights_and_failures_come_last():
    weights = by_rank(np.array([1.0, np.nan, 5.0, 1.0, 1.0, np.inf]), [8.0, 4.0, 2.0])
    assert weights.tolist() == [2, 0, 8, 2, 2, 0]
    np.testing.assert_allclose(log_weights(3.5), normalised(np.log(3.5) - np.log([1, 2, 3])))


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


def test_vanilla_es_moves_to_the_weighted_mean_of_the_best():
    search = start("vanilla-es", 7, mean=1.0, sigma=0.5, elite_fraction=0.25)
    weights = normalised(np.log(4.5) - np.log([1, 2, 3, 4]))
    expected = weights @ best_first(search, HISTORY[0])[:4]
    np.testing.assert_allclose(search.told(HISTORY[0]).mean, expected, rtol=1e-5)


def test_cem_refits_around_the_old_mean_and_adds_a_decaying_floor():
    search = start("cem", 7, mean=1.0, floor=0.01, final_floor=0.002, floor_decay=0.5)
    weights = normalised(np.log(9) - np.log(np.arange(1, 9)))
    for fitness, floor in zip(HISTORY, (0.01, 0.006, 0.004), strict=True):
        elites, old, search = best_first(search, fitness)[:8], search.mean, search.told(fitness)
        np.testing.assert_allclose(search.mean, weights @ elites, rtol=1e-5)
        variance = weights @ (elites - old) ** 2 + floor
        np.testing.assert_allclose(search.arrays()["search.own"] ** 2, variance, rtol=1e-4)


def test_snes_follows_the_natural_gradient():
    search, mean, sigma = start("snes", 7, mean=1.0, lr=0.7), np.ones(7), np.full(7, 0.1)
    utility = normalised(np.maximum(0, np.log(9) - np.log(np.arange(1, 17)))) - 1 / 16
    for fitness in HISTORY:
        noise, search = (best_first(search, fitness) - mean) / sigma, search.told(fitness)
        mean = mean + 0.7 * sigma * (utility @ noise)
        sigma = sigma * np.exp((3 + np.log(7)) / (5 * 7**0.5) / 2 * (utility @ (noise**2 - 1)))
        np.testing.assert_allclose([search.mean, search.arrays()["search.own"]], [mean, sigma], rtol=1e-4)


def test_pgpe_moves_the_mean_by_differences_and_sigma_by_sums():
    search, mean, sigma = start("pgpe", 7, mean=1.0, lr=0.7, sigma_lr=2.0), np.ones(7), np.full(7, 0.1)
    clipped = []
    for fitness in HISTORY:
        reward = (rankdata(fitness) - 1) / 15
        plus, minus, offsets = reward[::2], reward[1::2], members(search)[::2] - mean
        change = 2.0 * ((plus + minus) / 2 - reward.mean()) @ ((offsets**2 - sigma**2) / sigma) / 8
        clipped += list(abs(change) > 0.2 * sigma)
        mean = mean + 0.7 * (plus - minus) / 2 @ offsets / 8
        sigma = sigma + np.clip(change, -0.2 * sigma, 0.2 * sigma)
        search = search.told(fitness)
        np.testing.assert_allclose([search.mean, search.arrays()["search.own"]], [mean, sigma], rtol=1e-4)
    assert 0 < sum(clipped) < len(clipped)


def test_the_ga_keeps_its_elites_and_its_model_is_the_best():
    search = start("ga", 7, elite_fraction=3 / 16).told(HISTORY[0])
    elites, search = best_first(search, HISTORY[1])[:3], search.told(HISTORY[1])
    np.testing.assert_allclose(members(search)[:3], elites, rtol=1e-6)
    assert (search.mean == members(search)[0]).all()
    assert (search.told(np.minimum(-np.arange(16.0), -9)).mean == search.mean).all()  # a tie for first


def children(ranks, **settings):
    """4,000 children of four parents, whose weights are all 0, all 1, all 2 and all 3."""
    ga = strategy("ga", 64, sigma=0.01, **settings)
    state = ga.init(np.zeros(64, np.float32), np.array([1, 2], np.uint32))
    weights = state.own.weights + np.arange(4)[:, None]
    state = state._replace(own=state.own._replace(weights=weights, ranks=jax.numpy.array(ranks)))
    return np.asarray(jax.jit(jax.vmap(ga.member, (None, 0)))(state, np.arange(1, 4001)))


@pytest.mark.parametrize(
    ("ranks", "shares"), [([4, 3, 2, 1], [7, 5, 3, 1]), ([2, 2, 2, 1], [5, 5, 5, 1])], ids=["apart", "tied"]
)
def test_the_gas_tournaments_favour_the_better_parent(ranks, shares):
    drawn = children(ranks, tournament=2)
    parents = drawn.round().astype(int)
    assert (parents == parents[:, :1]).all()
    np.testing.assert_allclose(np.bincount(parents[:, 0]) / 4000, np.array(shares) / 16, atol=0.025)
    assert (drawn - parents).std() == pytest.approx(0.01, rel=0.02)


def test_the_gas_crossover_mixes_two_parents_evenly():
    parents = children([4, 3, 2, 1], tournament=1, crossover=0.4).round()
    mixed = parents[np.ptp(parents, axis=1) > 0]
    assert len(mixed) / 4000 == pytest.approx(0.4 * 3 / 4, abs=0.025)
    assert {len(set(child)) for child in mixed} == {2}
    assert (mixed == mixed.max(axis=1, keepdims=True)).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("size", "population"), [(2, 6), (10, 10), (20, 13)])
def test_cma_es_is_pycma_when_both_see_the_same_points(size, population):
    search = start("cma-es", size, mean=1.0, sigma=0.05, population=population)
    options = {"popsize": population, "verbose": -9, "updatecovwait": 0}
    theirs, stalled = cma.CMAEvolutionStrategy(np.ones(size), 0.05, options), []
    for _ in range(25):
        points = members(search, population)
        costs = points**2 @ np.logspace(0, 2, size)
        theirs.ask()
        theirs.tell(list(points), list(costs), check_points=False)
        stalled.append(not theirs.adapt_sigma.hsig(theirs))
        search = search.told(-costs)
        ours = search.arrays()
        covariance = ours["search.own.sigma"] ** 2 * ours["search.own.covariance"]
        expected = theirs.sigma**2 * theirs.sm.C
        np.testing.assert_allclose(search.mean, theirs.mean, atol=1e-5)
        np.testing.assert_allclose(covariance, expected, atol=2e-3 * expected.max())
    assert 0 < sum(stalled) < len(stalled)


def test_cma_es_decomposes_a_large_matrix_only_now_and_then():
    search, fresh = start("cma-es", 300), []
    for fitness in np.tile(HISTORY, (2, 1)):
        search = search.told(fitness)
        root, covariance = (search.arrays()[f"search.own.{name}"] for name in ("root", "covariance"))
        fresh.append(np.allclose(root @ root, covariance, atol=1e-5))
    assert fresh == [False, False, True] * 2


def test_sep_cma_es_updates_the_diagonal_alone_at_its_own_rates():
    search, full = start("sep-cma-es", 10), strategy("cma-es", 10).rates(10)
    rates, noise = strategy("sep-cma-es", 10).rates(10), best_first(search, HISTORY[0]) / 0.1
    c_1, c_mu, c_c = full.c_1 * (10 + 2) / 3, full.c_mu * (10 + 2) / 3, full.c_c
    positive, weights = np.array(rates.positive), np.array(rates.positive + rates.negative)
    path = (c_c * (2 - c_c) / (positive @ positive)) ** 0.5 * positive @ noise[:8]
    active = np.where(weights < 0, weights * 10 / (noise**2).sum(axis=1), weights)
    variances = 1 - c_1 - c_mu * weights.sum() + c_1 * path**2 + c_mu * active @ noise**2
    ours = search.told(HISTORY[0]).arrays()["search.own.covariance"]
    np.testing.assert_allclose(ours, variances / variances.mean(), rtol=1e-5)


def test_sep_cma_es_keeps_up_with_pycmas_diagonal_on_an_ellipsoid():
    def cost(x):
        return np.asarray(x) ** 2 @ np.logspace(0, 6, 20)

    options = {"CMA_diagonal": True, "ftarget": 1e-8, "seed": 1, "verbose": -9}
    theirs = cma.CMAEvolutionStrategy(np.ones(20), 0.5, options).optimize(cost)
    ours = covey.maximize(lambda x: -cost(x), np.ones(20), "sep-cma-es", 0.5, int(1.3 * theirs.countiter))
    assert -ours.fitness < 1e-8


def test_ties_do_not_shrink_cmas_sigma():
    search, rng = start("sep-cma-es", 10), np.random.default_rng(0)
    for _ in range(60):
        search = search.told((rng.permutation(16) > 0) * 1.0)  # all but one reach the task's ceiling
    assert search.arrays()["search.own.sigma"] > 0.1 / 10
