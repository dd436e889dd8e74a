"""One suite that every strategy passes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covey import UsageError, catalog
from covey.recipe.es import Schedule
from runs import STRATEGIES, quick_for
from searches import members, start, strategy

every_strategy = pytest.mark.parametrize("name", STRATEGIES)
KEY = np.array([1, 2], np.uint32)
RISING = np.arange(16.0)


def having(setting):
    return [name for name in STRATEGIES if setting in catalog.method_class(name).model_fields]


def small(name):
    return start(name, 5, mean=1.0)


def distance(weights):
    return ((weights - 0.5) ** 2).mean(axis=-1)


def compiled(method, fitness, size, steps):
    """A whole search as one call in float32, as on a device."""

    def step(state, _):
        population = jax.vmap(method.member, (None, 0))(state, jnp.arange(method.population))
        return method.tell(state, fitness(population)), method.spread(state)

    run = jax.jit(lambda: jax.lax.scan(step, method.init(jnp.zeros(size), KEY), length=steps))
    state, spreads = run()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    return state, np.asarray(spreads)


@every_strategy
@pytest.mark.parametrize("size", [1, 2])
def test_it_climbs_a_sphere_and_stays_there_in_float32(name, size):
    method = strategy(name, size)
    state, spreads = compiled(method, lambda x: -distance(x), size, steps=1000)
    assert distance(state.mean) < 1e-3
    assert spreads[0] == pytest.approx(method.sigma)


@pytest.mark.parametrize("name", quick_for("openes"))
def test_it_climbs_a_sphere_of_1000_weights(name):
    steps, share = {"cma-es": (60, 0.8), "ga": (300, 0.6), "pgpe": (400, 0.25)}.get(name, (300, 0.25))
    state, _ = compiled(strategy(name, 1000, population=32), lambda x: -distance(x), 1000, steps)
    assert distance(state.mean) < 0.25 * share


def test_diagonal_cma_learns_at_50000_weights():
    method = strategy("sep-cma-es", 50_000, sigma=0.01)
    _, _, *rates = method.rates(50_000)
    assert all(1e-6 < rate < 2 for rate in rates)
    state, _ = compiled(method, lambda x: x.sum(axis=1), 50_000, steps=10)
    assert state.mean.sum() > 10 * 0.01 * 50_000**0.5 / 2
    assert state.own.covariance.std() > 0


@pytest.mark.parametrize("name", ["cma-es", "sep-cma-es"])
def test_cma_outlasts_a_weight_that_does_not_matter_in_float32(name):
    state, _ = compiled(strategy(name, 3), lambda x: -abs(x[:, 0]) - abs(x[:, 1]), 3, steps=1000)
    assert state.own.condition > 1e6
    assert abs(state.mean[:2]).max() < 1e-6


@every_strategy
@pytest.mark.parametrize("level", [0.0, 0.35, np.nan])
def test_flat_fitness_moves_nothing(name, level):
    moving = small(name).told(RISING)  # now it has momentum to lose
    fitness = np.full(16, level)
    fitness[::3] = sum([level / 7] * 7)
    after = moving.told(fitness)
    np.testing.assert_equal(after.arrays(), moving.arrays() | {"search.step": 2})
    assert (members(after)[1:] != members(moving)[1:]).all()


@every_strategy
@pytest.mark.parametrize("failure", [np.nan, np.inf, -np.inf])
def test_a_failure_ranks_below_even_negative_fitness(name, failure):
    search = start(name, 50, population=2)
    failed, other = members(search, 2)
    assert search.told(np.array([failure, -100.0])).mean @ (other - failed) > 0


@every_strategy
def test_small_differences_count_beside_a_large_reward(name):
    search, fitness = small(name), np.random.default_rng(0).permutation(16) / 128
    assert (search.told(fitness).mean != 1).all()
    np.testing.assert_allclose(search.told(fitness + 1e7).mean, search.told(fitness).mean, rtol=1e-6)


# ARS and the GA must pick among ties, and Adam hides the direction. Their own tests have ties.
@pytest.mark.parametrize("name", sorted(set(STRATEGIES) - {"ars", "ga", "openes"}))
def test_tied_members_pull_alike(name):
    search, fitness = small(name), np.array([1.0, 0.0] * 8)
    direction, step = members(search)[::2].sum(axis=0) - 8, search.told(fitness).mean - 1
    if name == "snes":  # its utilities are centred
        direction -= 8 * (members(search).mean(axis=0) - 1)
    np.testing.assert_allclose(step / np.linalg.norm(step), direction / np.linalg.norm(direction), atol=1e-4)


@pytest.mark.parametrize("name", having("lr"))
def test_lr_follows_its_schedule_to_zero(name):
    first = start(name, 5, mean=1.0, lr_schedule=Schedule(shape="linear", final=0, steps=1)).told(RISING)
    assert (first.mean == small(name).told(RISING).mean).all()
    assert (first.told(RISING).mean == first.mean).all()


@pytest.mark.parametrize("name", having("sigma_schedule"))
def test_sigma_follows_its_schedule(name):
    method = strategy(name, 5, sigma=0.5, sigma_schedule={"shape": "linear", "final": 0.1, "steps": 4})
    state = method.init(jnp.zeros(5), KEY)._replace(step=jnp.uint32(2))
    assert method.spread(state) == pytest.approx(0.3)
    fixed = strategy(name, 5, sigma=0.3)
    np.testing.assert_allclose(method.member(state, 7), fixed.member(state, 7), rtol=1e-6)


@every_strategy
def test_a_member_is_the_same_in_any_company(name):
    search = small(name).told(RISING)
    assert (search.members(np.array([11, 3])) == members(search)[[11, 3]]).all()


@every_strategy
def test_noise_has_the_spread_sigma_and_no_seed_step_or_member_shares_it(name):
    method = strategy(name, 2500, sigma=0.3)
    draw = jax.jit(lambda state: jax.vmap(partial(method.member, state))(jnp.arange(1, 16, 2)))
    zero = method.init(jnp.zeros(2500), KEY)
    draws = np.concatenate(
        [draw(s) for s in (zero, zero._replace(step=zero.step + 1), zero._replace(key=KEY + 1))]
    )
    np.testing.assert_allclose(draws.std(axis=1), 0.3, rtol=0.06)
    assert abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.09


def test_neighbouring_seeds_and_steps_share_no_noise():
    zero, one = start("ars", 20_000, seed=0), start("ars", 20_000, seed=1)
    draws = np.concatenate([members(search)[::2] for search in (zero, zero.told(np.zeros(16)), one)])
    assert abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.04


@pytest.mark.parametrize("name", ["ars", "openes", "pgpe"])
def test_mirrored_members_come_in_whole_pairs(name):
    population = members(small(name))
    np.testing.assert_allclose(population[::2] + population[1::2], 2, rtol=1e-6)
    with pytest.raises(ValueError, match="use 14 or 16"):
        strategy(name, 5, population=15)


@every_strategy
def test_a_restored_search_goes_on_alike_in_float32(name):
    history = np.random.default_rng(0).normal(size=(4, 16))
    search = small(name).told(history[0]).told(history[1])
    saved = search.arrays()
    assert {leaf.dtype.itemsize for leaf in saved.values()} == {4}
    twin = small(name).restored(saved)
    for fitness in history[2:]:
        search, twin = search.told(fitness), twin.told(fitness)
    np.testing.assert_equal(twin.arrays(), search.arrays())


@every_strategy
def test_counters_rise_past_two_to_the_31(name):
    arrays = small(name).told(RISING).arrays()
    counters = {
        key: np.asarray(2**31 - 10, x.dtype)
        for key, x in arrays.items()
        if key.endswith(("step", "updates", "count"))
    }
    search, means = small(name).restored(arrays | counters), set()
    for _ in range(20):
        search = search.told(RISING)
        means.add(search.mean.tobytes())
    assert search.arrays()["search.step"] == 2**31 + 10
    # Adam's own count stops at 2**31 - 1, long after its correction has reached 1.
    assert all(search.arrays()[key] >= 2**31 - 1 for key in counters)
    assert np.isfinite(members(search)).all()
    assert len(means) == 20


@pytest.mark.parametrize("name", sorted(set(STRATEGIES) - {"cma-es", "ga"}))
def test_an_update_never_holds_the_population(name):
    method = strategy(name, 100_000, population=4096)
    state = jax.eval_shape(method.init, jnp.zeros(100_000), KEY)
    needs = jax.jit(method.tell).lower(state, jnp.zeros(4096)).compile().memory_analysis()
    assert needs.temp_size_in_bytes < 4 * 100_000 * 40


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cma-es", r'1,000,000 x 1,000,000 covariance matrix \(7,450.6 GiB.*Use "sep-cma-es"'),
        ("ga", r'250,000 parents of 1,000,000 weights \(1,862.6 GiB.*"vanilla-es"'),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size_and_an_alternative(name, message):
    with pytest.raises(UsageError, match=message):
        strategy(name, 10**6, population=10**6)
