"""Functions whose variables, or whose values, are far from 1 in size."""

import pickle

import cma
import numpy as np
import pytest

import covey
from runs import quick_for

BEST = np.array([4.7e-9, 2.2e4, 3, 1e-3])
SIZES = np.array([1e-8, 1e5, 10, 1e-2])
X0 = np.zeros(4)


def closeness(x, best=BEST):
    return -((x / best - 1) ** 2).sum(axis=-1)


def valley(x):
    """Rosenbrock's, whose variables interact."""
    x = x / BEST
    return -(100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(axis=-1)


@pytest.mark.parametrize("method", ["cma-es", "sep-cma-es"])
def test_cma_es_solves_unlike_scales_about_as_quickly_as_pycma(method):
    theirs = cma.CMAEvolutionStrategy(X0, 1e4, {"verbose": -9, "seed": 1})
    theirs.optimize(lambda x: -closeness(x))
    reached = -theirs.result.fbest
    ours = covey.maximize(closeness, X0, method, 1e4, batched=True, callback=lambda x: x.fitness >= reached)
    assert ours.fitness >= reached > -1e-12
    assert ours.evaluations < 1.5 * theirs.result.evaluations


@pytest.mark.parametrize(
    ("f", "x0", "settings"),
    [
        (valley, X0, {"sigma": 1e4}),
        (closeness, X0 + 1, {}),
        (closeness, X0 + 1, {"bounds": (0, 1e5)}),
        (lambda x: 5 + closeness(x), SIZES, {"bounds": (0, None)}),
    ],
)
def test_cma_es_goes_on_until_the_smallest_variable_is_found(f, x0, settings):
    np.testing.assert_allclose(covey.maximize(f, x0, batched=True, **settings).x, BEST, rtol=1e-6)


def test_a_search_in_new_coordinates_survives_pickling():
    optimizer = covey.Optimizer(X0, sigma=1e4)
    while not optimizer._frame:
        optimizer.tell(closeness(optimizer.ask()))
    copy = pickle.loads(pickle.dumps(optimizer))
    for one in (optimizer, copy):
        one.tell(closeness(one.ask()))
    assert (copy.ask() == optimizer.ask()).all()


@pytest.mark.parametrize("method", quick_for("ars", "openes", "cma-es"))
def test_every_method_takes_each_variables_scale_from_its_bounds(method):
    result = covey.maximize(closeness, SIZES / 10, method, steps=300, batched=True, bounds=(0, SIZES))
    np.testing.assert_allclose(result.x, BEST, rtol=0.05)


@pytest.mark.parametrize("method", quick_for("ars", "cem"))
def test_a_sigma_for_each_variable_makes_the_search_that_of_variables_of_size_1(method):
    plain = covey.maximize(closeness, X0, method, SIZES / 10, 20, batched=True)
    same = covey.maximize(lambda x: closeness(x * SIZES / 10), X0, method, 1, 20, batched=True)
    np.testing.assert_allclose(plain.mean, same.mean * SIZES / 10)
    assert plain.fitness > closeness(X0) + 0.1


@pytest.mark.parametrize("method", quick_for("ars", "cem"))
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_the_default_lr_and_floors_follow_a_sigma_of_any_size(method, size):
    result = covey.maximize(lambda x: closeness(x, 3 * size), X0, method, size, 400, batched=True)
    assert result.fitness > -0.01


def test_a_gain_within_wide_bounds_is_found_in_30_steps():
    result = covey.maximize(lambda x: -abs(x[0] - 420), [100], steps=30, bounds=(0, 1000))
    assert result.x[0] == pytest.approx(420, abs=1)


@pytest.mark.parametrize("sigma", [None, 50])
def test_an_lr_that_is_given_is_in_the_variables_own_units(sigma):
    """Adam's first step is lr in each variable."""
    result = covey.maximize(np.sum, X0 + 500, "openes", sigma, steps=1, bounds=(0, 1000), lr=3)
    np.testing.assert_allclose(result.mean, 503, rtol=1e-6)


@pytest.mark.parametrize("method", quick_for("ars", "openes", "cma-es"))
def test_every_method_ignores_the_unit_and_the_offset_of_the_values(method):
    plain, *others = (
        covey.maximize(lambda x, k=k, c=c: k * (closeness(x, 0.5) + c), X0, method, steps=5, batched=True)
        for k, c in [(1, 0), (1e-30, 0), (1e30, 0), (1e-9, 1e6)]
    )
    assert plain.mean.any()
    for other in others:
        np.testing.assert_allclose(other.mean, plain.mean, rtol=1e-6)
