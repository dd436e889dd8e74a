"""Every control method learns one task, whatever the units of its observations, actions and rewards."""

import itertools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import covey
from covey import catalog
from runs import assert_same_state, rows, slow, timeless, train
from scaled import Scaled, converted

TASKS = Path(__file__).with_name("scaled.py")
METHODS = ["auto-es", *catalog.STRATEGIES, *catalog.LEARNERS, *catalog.HYBRIDS]
# Each is a unit and an offset. A device computes in float32, which cannot hold larger offsets.
# No value reaches 1e18, from which RL counts a sample as failed.
UNITS = {
    "small": {"first": [1e-9, 0], "second": [1, 100], "action": [1e-9, 1e6], "reward": [1e-9, 0]},
    "far": {"first": [1e9, -1e8], "second": [1e-9, 1e9], "action": [5, 1], "reward": [1e3, 1e9]},
    "device": {"first": [1e-9, 1e4], "second": [1e9, 0], "action": [1e9, 3], "reward": [1e9, -1e4]},
}
QUICK = {("auto-es", "far"), ("openes", "device"), ("ppo", "small"), ("td3", "far")}
# No action that ignores a feature has a squared error below 0.04, and the best constant one has 0.08.
LEARNT = 0.03

# Only sizes and budgets are set here, to keep the runs short.
SMALL = {"model.hidden": [32, 32]}
CRITIC = {"critic": [32, 32], "batch": 64}
SEGMENTS = {"rollout": 64, "batch": 128}
BRED = {"method": {"population": 2, "learner": SEGMENTS}, "method.interval": 5, "budget.steps": 30}
SETTINGS = {
    "openes": {"model.hidden": [8], "budget.steps": 100},
    "a2c": {"budget.samples": 70_000},
    "ppo": {"method": SEGMENTS, "budget.samples": 35_000},
    "dqn": SMALL | {"model.bins": 9, "budget.samples": 20_000},
    **dict.fromkeys(("ddpg", "td3"), SMALL | {"method": CRITIC, "budget.samples": 5000}),
    "sac": SMALL | {"method": CRITIC, "budget.samples": 10_000},
    **dict.fromkeys(("erl", "cem-rl"), SMALL | {"method.learner": CRITIC, "budget.samples": 8000}),
    **dict.fromkeys(("pbt", "pbt-cso"), BRED),
}


def trained(method, units, out="run", task="Scaled", **changes):
    tables = {
        "task": {"name": f"{TASKS}:{task}", "args": units},
        "method": {"name": method},
        "eval": {"every": 0, "episodes": 4},
        "compute": {"workers": 1},
    }
    return train(tables, out, SETTINGS.get(method, {"budget.steps": 100}) | changes)


def observations(units):
    """Some in the task's plain units, and the same as the environment gives them."""
    env = Scaled(**units)
    seen = np.random.default_rng(0).uniform(-1, 1, (500, 3)) * env.widths
    return seen, converted(seen, *env.features)


def error(act, units):
    """The mean squared error of a policy's actions, in the task's plain units."""
    seen, given = observations(units)
    return Scaled(**units).error(seen.T, act(given).T).mean()


def exported(run):
    covey.export(run, Path("policy.onnx"))
    session = onnxruntime.InferenceSession("policy.onnx")
    dtype = np.float64 if session.get_inputs()[0].type == "tensor(double)" else np.float32
    return lambda given: session.run(["action"], {"observation": given.astype(dtype)})[0]


@pytest.mark.parametrize(
    ("method", "case"),
    [pair if pair in QUICK else slow(*pair) for pair in itertools.product(METHODS, UNITS)],
)
def test_a_method_learns_in_any_units(method, case):
    run = trained(method, UNITS[case], task="ScaledOnDevice" if case == "device" else "Scaled")
    own = error(covey.load(run).act, UNITS[case])
    assert own < LEARNT
    assert error(exported(run), UNITS[case]) == pytest.approx(own, abs=1e-4)


def test_float64_observations_keep_their_digits_in_a_space_that_declares_float32():
    units = UNITS["far"] | {"declared": "float32"}
    assert error(covey.load(trained("ars", units, **{"budget.steps": 40})).act, units) < LEARNT


@pytest.mark.parametrize("method", [slow(name) for name in ("ppo", "td3", "erl", "pbt", "ars")])
@pytest.mark.parametrize("case", ["far", "device"])
def test_a_run_in_odd_units_resumes_exactly(method, case):
    task = "ScaledOnDevice" if case == "device" else "Scaled"
    early = {"td3": {"method.warmup": 50}, "erl": {"method.learner.warmup": 50}}.get(method, {})
    uninterrupted, halves = (
        trained(method, UNITS[case], str(steps), task, **early, **{"budget.steps": steps}) for steps in (6, 3)
    )
    covey.resume(halves, {"budget.steps": 6}, progress=False)
    assert_same_state(uninterrupted, halves)
    assert timeless(uninterrupted)[-1] == timeless(halves)[-1]


@pytest.mark.parametrize("method", ["ars", slow("openes"), slow("ppo"), slow("td3")])
def test_a_policy_is_not_undone_by_a_constant_feature_that_starts_to_vary(method):
    first = trained(method, {}, "first", **({"budget.steps": 40} if method == "ars" else {}))
    before = error(covey.load(first).act, {})
    assert before < LEARNT
    for idle in (0.001, 0.05):
        assert error(covey.load(first).act, {"idle": idle}) == pytest.approx(before, abs=1e-6)
    changes = {"model.init": str(first), "budget.steps": 5, "checkpoint.keep_every": 1, "eval.every": 1}
    second = trained(method, {"idle": 0.05}, "second", **changes)
    for step in range(1, 6):
        assert error(covey.load(second, step=step).act, {"idle": 0.05}) < LEARNT


def test_a_trained_model_takes_a_new_floor():
    first = trained("ars", {}, "first", **{"budget.steps": 1})
    second = trained(
        "ars", {}, "second", **{"model.init": str(first), "model.std_floor": 2, "budget.steps": 1}
    )
    np.testing.assert_array_equal(covey.load(second).standardizer[1][:2], 0.5)


ENDED = {"shape": "linear", "final": 0, "steps": 2}


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("ars", {"method.lr_schedule": ENDED}),
        slow("ppo", {"method.lr_schedule": ENDED}),
        slow("sac", {"method.lr_schedule": ENDED, "method.warmup": 50}),
        slow("vanilla-es", {"method.sigma_schedule": ENDED}),
        slow("pbt", {"method.learner.lr_schedule": ENDED, "method.interval": 1}),
    ],
)
def test_nothing_moves_once_the_rate_is_0(method, changes):
    run = trained(method, {}, **changes, **{"budget.steps": 8, "eval.every": 1})
    scores = [row["eval/reward"] for row in rows(run)]
    assert scores[0] != scores[2]
    assert scores[2:] == [scores[2]] * 7
