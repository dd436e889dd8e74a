import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey import RunError, UsageError
from covey.evolution.bounds import Box
from covey.system import memory
from runs import STRATEGIES, quick_for

X0 = np.zeros(4)  # one size and one sigma wherever they will do, so that little is compiled


def sphere(x):
    return -((x - 0.5) ** 2).sum(axis=-1)


def rastrigin(x):
    return -(x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum(axis=-1)


@pytest.mark.parametrize("method", quick_for("openes", "cma-es", "ga"))
def test_every_method_solves_the_sphere_and_reaches_a_bound(method):
    seen = []

    def f(x):
        seen.append(x)
        return sphere(x)

    assert covey.maximize(sphere, X0, method, steps=300, batched=True).fitness > -1e-3
    low, high = np.array([0, 0, -np.inf, -1]), np.array([0.2, 1, np.inf, 0])  # x0 is on three of them
    result = covey.maximize(f, X0, method, steps=300, batched=True, bounds=(low, high))
    points = np.concatenate(seen)
    assert ((low <= points) & (points <= high)).all()
    np.testing.assert_allclose(result.x, [0.2, 0.5, 0.5, 0], atol=0.03)
    assert (result.fitness, result.evaluations) == (sphere(points).max(), len(points))
    assert result.fitness == sphere(result.x)


def test_the_default_is_cma_es_in_float64_which_does_not_leak():
    def f(x):
        assert (x.dtype, jnp.ones(1).dtype) == (np.float64, jnp.float32)
        return sphere(x)

    result = covey.maximize(f, [0, 0, 0, 0])
    assert (result.stop, result.evaluations) == ("converged", 8 * result.steps + 2)
    assert abs(result.x - 0.5).max() < 1e-12
    assert jnp.ones(1).dtype == jnp.float32


def test_plain_batched_and_ask_and_tell_are_one_search_which_survives_pickling():
    history, optimizer = [], covey.Optimizer(X0, seed=3)
    plain = covey.maximize(sphere, X0, steps=9, seed=3, callback=history.append)
    assert (covey.maximize(sphere, X0, steps=9, seed=3, batched=True).x == plain.x).all()
    assert (covey.maximize(sphere, X0, steps=9, seed=0).x != plain.x).all()
    for result in history:
        optimizer.ask().fill(7)
        optimizer.tell(list(sphere(optimizer.ask())))
        optimizer = pickle.loads(pickle.dumps(optimizer))
        assert (optimizer.result.x == result.x).all()
    assert (plain.stop, plain.steps, len(history)) == ("steps", 9, 9)


@pytest.mark.parametrize("shape", [(), (1,), (2, 2)])
def test_x0_may_have_any_shape_and_f_may_write_on_its_argument(shape):
    def f(x):
        assert x.shape == shape
        x -= 0.5
        return -(x**2) if x.size == 1 else -(x**2).sum()

    x = covey.maximize(f, np.zeros(shape)).x
    assert x.shape == shape
    np.testing.assert_allclose(x, 0.5)


def test_the_best_so_far_is_raw_and_never_a_failure():
    optimizer, asked = covey.Optimizer(X0), []
    for values in ([1, 2, 3, 4], [10, 20, 30, 40], [5, np.nan, np.inf, 6], [np.nan] * 4):
        asked.append(optimizer.ask())
        optimizer.tell(values + [np.nan] * 4)
    assert (optimizer.result.fitness, optimizer.result.x.tolist()) == (40, asked[1][3].tolist())


def test_no_steps_scores_x0_and_a_callback_can_stop():
    result = covey.maximize(sphere, X0, steps=0)
    assert (result.x.tolist(), result.fitness, result.evaluations) == ([0] * 4, -1, 1)
    result = covey.maximize(sphere, X0, callback=lambda result: result.steps == 3)
    assert (result.stop, result.steps, result.evaluations) == ("callback", 3, 25)


def test_it_finds_its_way_beside_a_region_of_nan():
    assert covey.maximize(lambda x: np.nan if x[0] > 0.5 else sphere(x), X0).fitness > -1e-12


def test_nothing_but_nan_is_an_error_at_first_and_an_end_later(caplog):
    with pytest.raises(RunError, match="NaN or an infinity at every point"):
        covey.maximize(lambda x: np.nan, X0)
    values = iter(range(-1, 8))
    result = covey.maximize(lambda x: next(values, np.nan), X0)
    assert (result.stop, result.fitness, result.steps) == ("failed", 7, 11)
    assert "last 10 steps" in caplog.text


NOISE = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("f", "stop"),
    [
        (lambda x: 0.35, "flat"),
        (lambda x: 1e-30 * sphere(x), "converged"),
        (lambda x: x @ x, "diverged"),
        (lambda x: sphere(x) + NOISE.normal(), "stagnated"),
    ],
)
def test_cma_es_says_why_it_stopped(f, stop):
    assert covey.maximize(f, X0, steps=5000).stop == stop


def test_variables_with_no_effect_end_the_search_once_the_others_are_found():
    results = [covey.maximize(lambda x: -(x[:, 0] ** 2), X0 + 1, seed=n, batched=True) for n in range(3)]
    assert {"condition"} <= {result.stop for result in results} <= {"condition", "converged", "flat"}
    assert all(abs(result.x[0]) < 1e-12 for result in results)


def test_f_never_sees_a_point_that_has_overflowed():
    def f(x):
        assert np.isfinite(x).all()
        return abs(x).max()

    assert covey.maximize(f, X0, "snes", sigma_lr=50).stop == "diverged"


@pytest.mark.parametrize("method", ["sep-cma-es", "cem", "snes"])
def test_a_search_with_no_maximum_stops_and_one_with_a_far_maximum_gets_there(method):
    assert covey.maximize(lambda x: x.sum(axis=1), X0, method, batched=True).stop == "diverged"
    far = covey.maximize(lambda x: sphere(x / 1e6), X0, method, batched=True)
    np.testing.assert_allclose(far.x, 5e5, rtol=1e-3)


@pytest.mark.parametrize("method", STRATEGIES)
def test_the_result_is_never_worse_than_x0(method, caplog):
    def peak(x):
        return 1 / (1 + 1e8 * ((x - 1e-6) ** 2).sum(axis=-1))

    result = covey.maximize(peak, X0, method, steps=20, batched=True, bounds=(0, 1))
    assert peak(result.x) == result.fitness >= peak(X0) > 0.99
    if method == "ars":
        assert "No point was better than x0" in caplog.text
    assert covey.maximize(peak, X0, method, callback=lambda _: True).fitness == peak(X0)


@pytest.mark.parametrize(("method", "bound"), [("ars", 100), ("cma-es", 1e6)])
def test_generous_bounds_cost_no_precision(method, bound):
    def peak(x):
        return np.exp(-((x - 0.5) ** 2).sum(axis=-1))

    result = covey.maximize(peak, X0, method, batched=True, bounds=(-bound, bound))
    assert result.fitness > 0.999


def test_f_may_be_undefined_at_x0_alone():
    def f(x):
        return sphere(np.linalg.inv(np.diag(x)).diagonal() ** -1)

    np.testing.assert_allclose(covey.maximize(f, X0, steps=150).x, 0.5, atol=1e-3)
    with pytest.raises(ZeroDivisionError):
        covey.maximize(lambda x: 1 / 0, X0)


def test_restarts_double_the_population_and_escape_local_optima():
    sizes = []

    def f(x):
        sizes.append(len(x))
        return rastrigin(x)

    once, again = (covey.maximize(f, X0 + 3, sigma=2, batched=True, restarts=n) for n in (0, 4))
    assert once.fitness < -0.9
    assert (again.restarts, set(sizes)) == (4, {1, 8, 16, 32, 64, 128})
    assert again.fitness > -1e-10


def test_a_restart_that_cannot_fit_keeps_the_result(monkeypatch, caplog):
    monkeypatch.setattr(memory, "total", lambda: 1500)
    result = covey.maximize(sphere, X0, restarts=3)
    assert (result.stop, result.restarts) == ("converged", 0)
    assert "no more restarts" in caplog.text


def test_cma_es_ends_on_a_bound_and_copes_with_boxes_of_any_width():
    low, high = np.array([0, -1e-6, 0, -1e9]), np.array([0, 1e-6, 0.25, 1e9])
    scale, best = np.array([1, 1e-6, 1, 1]), np.array([0, 0.5, 0.25, 0.5])
    result = covey.maximize(lambda x: sphere(x / scale), X0, bounds=(low, high))
    np.testing.assert_allclose(result.x / scale, best, atol=1e-6)


@given(st.floats(-1e3, 1e3), st.floats(1e-3, 10), st.sampled_from([(0, 1), (None, 1), (0, None), (0, 1e308)]))
def test_the_map_into_a_box_has_no_jumps(x, sigma, bounds):
    near, far = Box(bounds, np.zeros(1), sigma)(np.array([[x], [x + 1e-3]]))
    assert abs(near - far) <= 1.001e-3


def test_settings_reach_the_method():
    result = covey.maximize(sphere, X0, "OpenES", steps=2, population=np.int64(6), lr=0, lr_schedule="cosine")
    assert (result.evaluations, result.mean.tolist()) == (14, [0] * 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": lambda x: x}, r"f returned the shape \(4,\) for one point"),
        ({"f": lambda x: x[:, :1], "batched": True}, r"the shape \(1, 1\). It must be \(1,\)"),
        ({"f": np.sum, "batched": True}, r"the shape \(\). It must be \(1,\)"),
        ({"f": lambda x: None}, "f returned None"),
        ({"f": lambda x: "1"}, "f returned '1'"),
        ({"f": lambda x: 1j}, "f returned 1j"),
        ({"f": X0}, "f must be a function"),
        ({"callback": 3}, "callback must be a function"),
        ({"x0": []}, "at least one number"),
        ({"x0": [0, np.nan]}, "NaN or infinite"),
        ({"x0": [[1], [1, 2]]}, r"x0 is \[\[1\], \[1, 2\]\]"),
        ({"method": "cmaes"}, 'Did you mean "cma-es"'),
        ({"method": "lora-es"}, "trains language models"),
        ({"method": dict}, "subclass of covey.Strategy"),
        ({"sigma": 0}, "^sigma = 0: should be greater than 0"),
        ({"sigma": [1, 1]}, r"an array of them with x0's shape, \(4,\)"),
        ({"sigma": [1, 1, 0, 1]}, "must be a number above 0"),
        ({"x0": [0, 1e23], "sigma": 1}, r"Entry 1 of x0 is 1e\+23, so a sigma of 1 is lost"),
        ({"steps": -1}, "^steps = -1"),
        ({"seed": 0.5}, "^seed = 0.5"),
        ({"step": 5}, "Did you mean steps"),
        ({"lr": 1}, "lr is not a setting of cma-es"),
        ({"episodes": 2}, "means nothing for a function"),
        ({"method": "ars", "population": 7}, "use 6 or 8"),
        ({"method": "ars", "lr_schedule": {"shap": "linear"}}, "Did you mean lr_schedule.shape"),
        ({"method": "ars", "restarts": 1}, 'restarts is for "cma-es"'),
        ({"bounds": [(0, 1)] * 4}, r"bounds is \(low, high\)"),
        ({"bounds": (0, [1, 1])}, r"x0 of shape \(4,\)"),
        ({"bounds": (1, -1)}, "Entry 0 of x0 is 0.0, which is not between its bounds, 1.0 and -1.0"),
        ({"x0": np.zeros(10**6)}, 'covariance matrix.*"sep-cma-es"'),
        ({"x0": np.zeros(10**6), "method": "ars", "population": 10**6}, r"1,000,000 points.*7,450.6 GiB"),
    ],
)
def test_a_mistake_names_its_cause(changes, message):
    with pytest.raises(UsageError, match=message):
        covey.maximize(**{"f": sphere, "x0": X0} | changes)


def test_a_wrong_tell_is_refused_and_changes_nothing():
    optimizer = covey.Optimizer(X0)
    points = optimizer.ask()
    with pytest.raises(UsageError, match=r"tell was given the shape \(7,\). It must be \(8,\)"):
        optimizer.tell(sphere(points)[1:])
    optimizer.tell(sphere(points))
    with pytest.raises(UsageError, match="ask before each tell"):
        optimizer.tell(sphere(points))
    assert optimizer.result.evaluations == 8


def test_what_other_libraries_users_would_type_is_not_misread():
    with pytest.raises(covey.UsageError, match="a pair for each coordinate"):
        covey.maximize(np.sum, [0.5, 5], bounds=[(0, 1), (2, 10)])
    with pytest.raises(covey.UsageError, match=r"0\.5 is not a method.*sigma="):
        covey.maximize(np.sum, [0.0], 0.5)
    assert covey.maximize(sphere, X0, steps=3, callback=lambda _: 1).steps == 3


def test_a_search_that_never_moves_says_so(caplog):
    covey.maximize(lambda x: np.round(x).sum(), X0, sigma=0.01, steps=12)
    assert caplog.text.count("has not moved") == 1


def test_the_mean_is_that_of_the_restart_that_found_the_best_point():
    optimizer = covey.Optimizer(X0, restarts=1)
    while not optimizer.result.restarts:
        optimizer.tell([sphere(x) for x in optimizer.ask()])
    optimizer.tell([sphere(x) for x in optimizer.ask()])
    np.testing.assert_allclose(optimizer.result.mean, optimizer.result.x, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_ars_ignores_the_scale_of_the_values(scale):
    plain, scaled = (
        covey.maximize(lambda x, k=k: k * sphere(x), X0, "ars", steps=5).mean for k in (1, scale)
    )
    np.testing.assert_allclose(scaled, plain)
