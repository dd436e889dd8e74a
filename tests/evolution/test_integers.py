import itertools

import numpy as np
import pytest

import covey
from covey import UsageError
from runs import quick_for

X0 = np.zeros(4)


@pytest.mark.parametrize("method", quick_for("cma-es"))
def test_every_method_finds_the_nearest_integers_within_the_bounds(method):
    seen, best = [], np.array([3.3, -9, 0.8, 0.25])
    low, high = np.array([-10, -2.5, 0, -1]), np.array([10, 7.5, 1, 1])

    def f(x):
        seen.append(x)
        return -((x - best) ** 2).sum(axis=1)

    result = covey.maximize(
        f, X0 + 0.4, method, steps=200, batched=True, bounds=(low, high), integers=range(3)
    )
    points = np.concatenate(seen)
    assert ((low <= points) & (points <= high)).all()
    assert (points[:, :3] % 1 == 0).all() and (result.mean[:3] % 1 == 0).all()
    assert result.x[:3].tolist() == [3, -2, 1]
    assert result.x[3] == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("method", quick_for("cma-es", among=["cma-es", "sep-cma-es", "snes", "pgpe", "cem"]))
def test_an_integer_can_still_change_after_the_other_variables_have_settled(method):
    optimizer = covey.Optimizer(X0, method, integers=[0])
    for best in (0, 1):
        for _ in range(80):
            optimizer.tell(-((optimizer.ask() - [best, 0.5, 0.5, 0.5]) ** 2).sum(axis=1) + best)
        assert optimizer.result.x[0] == best


def test_the_real_variables_are_solved_exactly_and_the_search_ends():
    best = np.array([40, 0.3, -7, 2.5])
    result = covey.maximize(lambda x: -((x - best) ** 2).sum(), X0, integers=[0, -2])
    assert result.stop in ("converged", "flat")
    np.testing.assert_allclose(result.x, best, atol=1e-9)


def test_a_knapsack_has_the_answer_that_enumeration_finds():
    worth, weight = np.array([10, 13, 7, 8]), np.array([5, 7, 4, 3.5])
    best = max(x @ worth for x in map(np.array, itertools.product(range(4), repeat=4)) if x @ weight <= 23)
    result = covey.maximize(
        lambda x: x @ worth,
        X0,
        bounds=(0, 3),
        integers=range(4),
        constraints=lambda x: x @ weight - 23,
        restarts=1,
    )
    assert result.fitness == best


@pytest.mark.parametrize("integers", [[4], [-5], [0, 1, 1, 0], [True, False], [0.5], 2, "01", [[0], [1]]])
def test_integers_must_be_indices(integers):
    with pytest.raises(UsageError, match="must list indices from 0 to 3"):
        covey.Optimizer(X0, integers=integers)


def test_bounds_must_hold_an_integer():
    with pytest.raises(UsageError, match=r"Variable 1 is an integer.*none between its bounds, 0.2 and 0.8"):
        covey.Optimizer(X0 + 0.5, bounds=(0.2, 0.8), integers=[1])
