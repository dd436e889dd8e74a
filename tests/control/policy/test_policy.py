"""Policies over every kind of space, against Gymnasium's spaces and onnxruntime."""

from dataclasses import replace

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from covey import UsageError
from covey.control.envs import spaces
from covey.control.policy.normalizer import Moments
from covey.control.policy.onnx_export import to_onnx
from covey.control.policy.policy import Architecture, Policy
from covey.recipe.settings import PolicySettings
from toys import ACTIONS, OBSERVATIONS


def new_policy(observations, actions, **settings):
    architecture = Architecture(
        observations=spaces.observation_space(observations),
        actions=spaces.action_space(actions),
        **PolicySettings(**settings).model_dump(exclude={"init"}),
    )
    return Policy.new(architecture, np.random.default_rng(0))


def random_policy(observations, actions, **settings):
    policy, rng = new_policy(observations, actions, **settings), np.random.default_rng(1)
    features = policy.architecture.observations.features
    moments = Moments(10, rng.normal(0, 0.2, features), rng.uniform(1, 50, features))
    return replace(
        policy, weights=rng.normal(0, 0.8, policy.weights.size).astype(np.float32), moments=moments
    )


def check_export(observations, actions, folder, **settings):
    policy = random_policy(observations, actions, **settings)
    policy.save(folder)
    session = onnxruntime.InferenceSession(to_onnx(Policy.load(folder)))
    observations.seed(0)
    seen = [observations.sample() for _ in range(40)]
    nested = isinstance(observations, gymnasium.spaces.Tuple | gymnasium.spaces.Dict)
    batch = [gymnasium.spaces.flatten(observations, one) for one in seen] if nested else seen
    (exported,) = session.run(["action"], {"observation": np.array(batch, np.float32)})
    ours = [policy.act(one) for one in seen]
    assert all(actions.contains(action) for action in ours)
    assert all(actions.contains(exported[i, ...]) for i in range(40))
    assert len(np.unique(exported, axis=0)) > 1
    np.testing.assert_allclose(exported, ours, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_onnx_reproduces_the_policy_for_any_observations(name, tmp_path):
    check_export(OBSERVATIONS[name], ACTIONS["open"], tmp_path)


@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hidden": [9, 5], "squash": True, "obs_clip": 2},
        {"hidden": [16], "activation": "relu", "bias": False},
    ],
)
def test_onnx_reproduces_the_policy_for_any_actions(name, settings, tmp_path):
    check_export(Box(-9, 9, (2, 3)), ACTIONS[name], tmp_path, **settings)


@pytest.mark.parametrize("name", ["scalar", "matrix", "double", "integer"])
def test_onnx_reproduces_bins(name, tmp_path):
    check_export(OBSERVATIONS["matrix"], ACTIONS[name], tmp_path, bins=4, normalize=False)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_features_are_gymnasiums_flattening(name):
    space = OBSERVATIONS[name]
    space.seed(0)
    for value in (space.sample() for _ in range(20)):
        assert (
            spaces.observation_space(space).flatten(value) == gymnasium.spaces.flatten(space, value)
        ).all()


def test_a_linear_policy_in_closed_form():
    policy = new_policy(Box(-99, 99, (3,)), Box(10, 30, (1,)), std_floor=0.5, obs_clip=3)
    moments = Moments(4, np.array([1.0, 0, 0]), 4 * np.array([2.0, 0.1, 1]) ** 2)
    policy = replace(policy, weights=np.float32([0.1, 0.2, 0.05, -0.3]), moments=moments)
    output = 0.1 * (5 - 1) / 2 + 0.2 * 1 / 0.5 + 0.05 * 3 - 0.3
    assert policy.act([5, 1, 50]) == pytest.approx([20 + 10 * output])
    assert policy.act([[5, 1, 50], [1, 0, 0]])[:, 0] == pytest.approx([20 + 10 * output, 17])


def test_a_feature_that_never_varied_is_read_as_zero():
    policy = new_policy(Box(-9, 9, (1,)), Box(-1, 1, (1,)), bias=False)
    moments = Moments.empty(1).merged(np.array([3, 7]), np.full((2, 1), 0.1), np.zeros((2, 1)))
    assert replace(policy, weights=np.float32([1]), moments=moments).act([5]) == 0


@pytest.mark.parametrize("unit", [1e-12, 1e-7, 1, 1e12])
@pytest.mark.parametrize("offset", [0, 1e10])
def test_a_feature_is_standardised_in_any_unit(unit, offset):
    seen = np.random.default_rng(0).normal(size=(100, 1))
    given = unit * (seen + offset)
    moments = Moments.empty(1).merged(np.ones(100, int), given, np.zeros_like(given))
    policy = replace(new_policy(Box(-9, 9, (1,)), Box(-1, 1, (1,))), moments=moments)
    standardized = policy.standardized(given, policy.standardizer)
    np.testing.assert_allclose(standardized, (seen - seen.mean()) / seen.std(), atol=1e-4)


@pytest.mark.parametrize(("later", "size"), [(10, 0.02), (250, 0.4), (99_000, 1)])
def test_a_feature_that_starts_to_vary_is_faded_in(later, size):
    moments = Moments.empty(1).merged(np.array([1000]), np.ones((1, 1)), np.zeros((1, 1)))
    moments = moments.merged(np.array([later]), np.ones((1, 1)), np.full((1, 1), later * 1e-3**2))
    assert 1e-3 / moments.divisor() == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize(
    ("low", "high", "action"),
    [
        (0, 2.4e9, 1.8e9),
        (-5e12, 5e12, 2.5e12),
        (1e9, 1e10, 7.75e9),
        (-1e-9, 1e-9, 5e-10),
        (0, 1e9, 0.5),
        (-1e10, 1e10, 0.5),
        (-(2**31), 2**31 - 1, 0.5),
        (-3.4e38, 3.4e38, 0.5),
    ],
)
def test_a_large_range_is_spanned_unless_its_bound_stands_for_none(low, high, action):
    policy = new_policy(Box(-9, 9, (1,)), Box(low, high, (1,)))
    assert replace(policy, weights=np.float32([0, 0.5])).act([0]) == pytest.approx(action, rel=1e-6, abs=0)


def test_bins_are_evenly_spaced_over_the_range():
    policy = random_policy(Box(-9, 9, (6,)), ACTIONS["scalar"], bins=5)
    assert {*policy.act(np.random.default_rng(0).normal(0, 9, (500, 6)))} == {2, 3, 4, 5, 6}


@pytest.mark.parametrize("name", ["open", "discrete"])
def test_bins_need_a_bounded_box(name):
    with pytest.raises(UsageError, match="needs bounded Box actions"):
        new_policy(OBSERVATIONS["matrix"], ACTIONS[name], bins=5)


@pytest.mark.parametrize(("name", "wrong"), [("matrix", [1, 2]), ("discrete", 3), ("dict", {"z": 1})])
def test_a_wrong_observation_is_named(name, wrong):
    with pytest.raises(UsageError, match="This policy takes observations of"):
        new_policy(OBSERVATIONS[name], ACTIONS["scalar"]).act(wrong)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 20))
def test_an_action_does_not_depend_on_the_rest_of_the_batch(features, outputs, n):
    policy = random_policy(Box(-9, 9, (features,)), Box(-np.inf, np.inf, (outputs,)), hidden=[7])
    rng = np.random.default_rng(0)
    weights, seen = (
        rng.normal(size=(n, policy.weights.size)).astype(np.float32),
        rng.normal(size=(n, features)),
    )
    alone = [replace(policy, weights=w.copy()).act(one) for w, one in zip(weights, seen, strict=True)]
    np.testing.assert_array_equal(policy.step(policy.params(weights), (), seen).action, alone)


def merge(moments, groups):
    counts = np.array([len(group) for group in groups])
    means = np.array([group.mean(axis=0) for group in groups])
    return moments.merged(counts, means, np.array([len(group) * group.var(axis=0) for group in groups]))


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=4))
def test_merged_moments_are_those_of_all_the_data(rounds):
    rng, moments, data = np.random.default_rng(0), Moments.empty(2), []
    for sizes in rounds:
        groups = [rng.normal(rng.normal(5, 3), 2, (size, 2)) for size in sizes]
        moments, data = merge(moments, groups), data + groups
    np.testing.assert_allclose(moments.mean, np.concatenate(data).mean(axis=0))
    np.testing.assert_allclose(moments.std(), np.concatenate(data).std(axis=0), atol=1e-12)


def test_moments_hold_at_billions_of_observations_near_a_million():
    moments = Moments(3 * 10**9, np.array([1e6]), np.array([3e9]))
    moments = merge(moments, np.random.default_rng(0).normal(1e6, 1, (100, 1000, 1)))
    assert moments.seen == 3 * 10**9 + 10**5
    assert (moments.mean[0], moments.std()[0]) == (pytest.approx(1e6, abs=1e-4), pytest.approx(1, abs=1e-4))
