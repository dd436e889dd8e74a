import pickle

import numpy as np
import pytest
from scipy.optimize import minimize

import covey
from covey import RunError, UsageError
from runs import quick_for

X0 = np.zeros(4)


def sphere(x):
    return -((x - 0.5) ** 2).sum(axis=-1)


def g(x):
    return [1e6 * (x @ x - 0.6), 1e-6 * (0.6 - x[0])]  # x0 breaks the second


@pytest.mark.parametrize("method", quick_for("cma-es"))
def test_every_method_finds_scipys_optimum_and_calls_f_only_at_feasible_points(method):
    seen = []

    def f(x):
        assert len(x)
        seen.extend(x)
        return sphere(x)

    limits = {"type": "ineq", "fun": lambda x: -np.array(g(x)) * [1e-6, 1e6]}
    expected = minimize(lambda x: -sphere(x), X0, constraints=limits, tol=1e-12)
    result = covey.maximize(f, X0, method, steps=300, batched=True, constraints=g)
    assert all(max(g(x)) <= 0 for x in [*seen, result.x])
    assert (result.feasible, result.evaluations) == (True, len(seen))
    assert result.fitness == pytest.approx(-expected.fun, abs=1e-6 if method == "cma-es" else 0.02)


@pytest.mark.parametrize("impossible", [lambda x: [x[0] - 1, 2 - x[0]], lambda x: np.nan, lambda x: 1])
def test_with_no_feasible_point_there_is_no_answer(impossible, caplog):
    result = covey.maximize(lambda x: pytest.fail("f was called"), X0, constraints=impossible)
    assert (result.feasible, result.stop, result.evaluations) == (False, "infeasible", 0)
    assert np.isnan(result.x).all() and result.fitness == -np.inf
    assert "No point met the constraints" in caplog.text


def test_nan_from_either_function_is_avoided():
    def limit(x):
        return np.nan if x[1] > 0.3 else [x[0] - 0.2, -1]

    result = covey.maximize(lambda x: np.nan if x[2] > 0.4 else sphere(x), X0, constraints=limit, steps=300)
    np.testing.assert_allclose(result.x, [0.2, 0.3, 0.4, 0.5], atol=1e-3)
    with pytest.raises(RunError, match="NaN or an infinity at every point"):
        covey.maximize(lambda x: np.nan, X0, constraints=g)


def test_ask_gives_only_feasible_points_and_survives_pickling():
    optimizer, counts = covey.Optimizer(X0, constraints=lambda x: 1 - x[0]), []
    assert not optimizer.result.feasible
    for _ in range(30):
        points = optimizer.ask()
        optimizer = pickle.loads(pickle.dumps(optimizer))
        assert (points[:, 0] >= 1).all()
        counts.append(len(points))
        optimizer.tell([sphere(x) for x in points])
    result = covey.maximize(sphere, X0, constraints=lambda x: 1 - x[0], callback=lambda r: r.steps == 30)
    assert counts[0] == 0 and optimizer.result.x.tolist() == result.x.tolist()


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ([g, g], "It must be one function"),
        (lambda x: x[0] < 1, "For a <= b, return a - b"),
        (lambda x: [-1.0, x[0] < 1], "For a <= b, return a - b"),
        (lambda x: None, "constraints returned None"),
        (lambda x: x[x > 0], "It must always return as many"),
    ],
)
def test_a_mistake_names_its_cause(constraints, message):
    with pytest.raises(UsageError, match=message):
        covey.maximize(sphere, X0, constraints=constraints)
