"""Convolutional policies, against PyTorch, onnxruntime and JAX, and at work on a toy screen."""

from dataclasses import replace

import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict

import covey
from covey import RunError, UsageError
from covey.control.envs import spaces
from covey.control.envs.gym_batch import GymBatch
from covey.control.host.episodes import EpisodeJob, play
from covey.control.host.reference_batch import ReferenceJob, sample
from covey.control.policy.conv import Conv
from covey.control.policy.onnx_export import to_onnx
from covey.control.policy.policy import Architecture, Policy
from covey.recipe.settings import PolicySettings
from runs import TOYS, assert_same_state, recipe, rows, timeless, train
from screens import Spot

SPOT = f"{TOYS.with_name('screens.py')}:Spot"
# Each shape, its settings, and the way from a batch of it to [batch, channels, height, width].
CASES = {
    "atari": ((4, 84, 84), {"hidden": [8], "activation": "relu"}, lambda x: x),
    "last": ((21, 26, 3), {"hidden": [7, 5]}, lambda x: x.transpose(0, 3, 1, 2)),
    "grey": ((6, 9), {"bias": False}, lambda x: x[:, None]),
    "stacked": (
        (2, 12, 18, 3),
        {"conv": [[4, 3, 3], [5, 1, 2], [3, 2, 1]]},
        lambda x: x.transpose(0, 1, 4, 2, 3).reshape(-1, 6, 12, 18),
    ),
}


def screen(shape):
    return Box(0, 255, shape, np.uint8)


def architecture(observations, actions=None, **settings):
    return Architecture.of(
        spaces.observation_space(observations),
        spaces.action_space(actions or Box(-np.inf, np.inf, (3,))),
        **PolicySettings(**settings).model_dump(exclude={"init"}),
    )


def random_policy(name, members=4):
    """A policy, the weights of some members, and an observation for each."""
    (shape, settings, _), rng = CASES[name], np.random.default_rng(0)
    images = rng.integers(0, 256, (12 + members, *shape), np.uint8)
    policy = Policy.new(architecture(screen(shape), **settings), rng, reference=images[:12].reshape(12, -1))
    weights = policy.weights + 0.2 * rng.standard_normal((members, policy.weights.size), np.float32)
    return replace(policy, weights=weights[0]), weights, images[12:]


def spot_envs(**args):
    return GymBatch(Spot(**args), lambda: Spot(**args), None, lambda env_id: None)


def spot_recipe(steps, **args):
    return recipe(SPOT, steps, "openes", **args) | {"model": {"hidden": [], "reference": 16}}


@pytest.mark.parametrize("name", CASES)
def test_it_is_torchs_convolution_and_batch_norm_with_the_references_statistics(name):
    torch = pytest.importorskip("torch")
    functional, (shape, _, channels_first) = torch.nn.functional, CASES[name]
    policy, _, images = random_policy(name)
    plan, flat = policy.architecture, iter(policy.weights.tolist())

    def take(*shape):
        return torch.tensor([next(flat) for _ in range(np.prod(shape))]).reshape(shape).double()

    def bias(width):
        return take(width) if plan.bias else None

    def normalised(x):
        shift, gain = bias(x.shape[1]), 1 + take(x.shape[1])
        variance, mean = torch.var_mean(x[:12].transpose(0, 1).flatten(1), dim=1, correction=0)
        return functional.batch_norm(x, mean, variance, gain, shift)

    both = np.concatenate([policy.frozen["reference"].reshape(-1, *shape), images])
    x, planes = torch.tensor(channels_first(both)).double(), {"atari": 4, "stacked": 2}.get(name, 1)
    for filters, side, stride in plan.conv:
        kernel = take(planes, side, side, x.shape[1] // planes, filters).permute(4, 0, 3, 1, 2).flatten(1, 2)
        x, planes = normalised(functional.conv2d(x, kernel, stride=stride)).relu(), 1
    x = x.permute(0, 2, 3, 1).flatten(1)
    for width in plan.hidden:
        x = getattr(torch, plan.activation)(normalised(x @ take(x.shape[1], width)))
    expected = functional.linear(x, take(x.shape[1], 3).T, bias(3))[12:]
    assert next(flat, None) is None
    np.testing.assert_allclose(policy.act(images), expected, atol=2e-4)


def test_images_in_a_tiny_unit_give_the_same_actions():
    def actions(unit):
        rng = np.random.default_rng(0)
        images = (unit * rng.normal(size=(16, 6, 9))).astype(np.float32)
        plan = architecture(Box(-9, 9, (6, 9)), network="conv")
        return Policy.new(plan, rng, reference=images[:12].reshape(12, -1)).act(images[12:])

    np.testing.assert_allclose(actions(1e-9), actions(1), atol=1e-3 * abs(actions(1)).max())


@pytest.mark.parametrize("name", CASES)
def test_onnx_reproduces_a_saved_policy(name, tmp_path):
    policy, _, images = random_policy(name)
    policy.save(tmp_path)
    session = onnxruntime.InferenceSession(to_onnx(Policy.load(tmp_path)))
    (exported,) = session.run(["action"], {"observation": images.astype(np.float32)})
    assert np.ptp(exported, axis=0).min() > 0.01
    np.testing.assert_allclose(exported, policy.act(images), atol=2e-4)


@pytest.mark.parametrize("name", CASES)
def test_an_action_does_not_depend_on_the_rest_of_the_batch(name):
    policy, weights, images = random_policy(name)
    alone = [replace(policy, weights=w.copy()).act(image) for w, image in zip(weights, images, strict=True)]
    np.testing.assert_array_equal(
        policy.step(policy.params(weights), (), images.reshape(4, -1)).action, alone
    )
    np.testing.assert_array_equal(policy.act(images), [policy.act(image) for image in images])


@pytest.mark.parametrize("name", ["last", "grey"])
def test_jax_computes_the_same_for_each_member(name):
    policy, weights, images = random_policy(name)
    features = images.reshape(4, -1)

    def member(weights, features):
        return policy.step(policy.params(weights[None]), (), features).action

    compiled = jax.jit(jax.vmap(member, (0, None)))(weights, features)
    expected = [replace(policy, weights=one).act(images) for one in weights]
    np.testing.assert_allclose(compiled, expected, atol=2e-4)


def test_each_member_is_normalised_once_and_keeps_its_layers_as_others_leave(monkeypatch):
    envs, rng, folds = spot_envs(ragged=True), np.random.default_rng(0), []
    reference = sample(envs, ReferenceJob(8, 0, False))
    policy = Policy.new(architecture(screen((6, 9)), Spot.action_space), rng, reference=reference)
    weights, seeds = rng.standard_normal((12, policy.weights.size), np.float32), np.arange(12)
    alone = [
        play(envs, EpisodeJob(policy, seeds[[i]], weights[[i]], False, False))[0].reward[0] for i in seeds
    ]
    fold = Conv._folded
    monkeypatch.setattr(Conv, "_folded", lambda *args: folds.append(1) or fold(*args))
    together, _ = play(envs, EpisodeJob(policy, seeds, weights, False, False))
    assert len({*together.length}) > 4
    assert (len(folds), together.reward.tolist()) == (12, alone)


def test_the_reference_batch_follows_its_seed_and_outlasts_tolerated_errors():
    one, again, other = (sample(spot_envs(), ReferenceJob(30, seed, False)) for seed in (1, 1, 2))
    assert (one.dtype, one.shape, len(np.unique(one, axis=0))) == (np.uint8, (30, 54), 6)
    assert (one == again).all() and (one != other).any()
    assert sample(spot_envs(fault="raise", every=2), ReferenceJob(30, 1, True)).min() == 200


@pytest.mark.parametrize(
    ("observations", "settings", "image"),
    [
        (screen((4, 84, 84)), {}, (4, 84, 84, 1)),
        (screen((210, 160, 3)), {}, (1, 210, 160, 3)),
        (screen((3, 60, 80)), {}, (3, 60, 80, 1)),
        (screen((7, 7, 20)), {}, (1, 7, 7, 20)),
        (Box(0, 1, (2, 8)), {"network": "conv"}, (1, 2, 8, 1)),
        (Box(0, 1, (8, 8)), {"conv": [[4, 3, 1]]}, (1, 8, 8, 1)),
        (Box(0, 1, (84, 84)), {}, None),
        (screen((128,)), {}, None),
        (screen((2, 30)), {}, None),
        (screen((84, 84)), {"network": "MLP"}, None),
    ],
)
def test_which_observations_are_convolved_and_how_they_lie(observations, settings, image):
    plan = architecture(observations, **settings)
    network = plan.make_network({})
    assert (network.convolutions[0].source if isinstance(network, Conv) else None) == image
    assert plan.normalize == (image is None)


@pytest.mark.parametrize("task", [SPOT, SPOT.replace(":Spot", ":JaxSpot")], ids=["host", "device"])
@pytest.mark.slow
def test_it_learns_to_see_a_faint_spot(task):
    changes = {"method.population": 24, "method.sigma": 0.02, "eval.every": 0, "eval.episodes": 16}
    first, *_, last = rows(train(spot_recipe(20), "run", changes | {"task.name": task}))
    assert first["eval/reward"] < 8 and last["eval/reward"] > 11.5


def test_resuming_is_exact_with_other_workers_and_the_model_starts_another_run():
    tables = spot_recipe(4, ragged=True)
    whole, halves = train(tables, "whole"), train(tables, "halves", {"budget.steps": 2})
    covey.resume(halves, {"budget.steps": 4, "compute.workers": 2, "compute.chunk": 3}, progress=False)
    assert_same_state(whole, halves)
    assert timeless(whole) == timeless(halves)
    later = train(tables, "later", {"seed": 5, "model.init": str(whole), "budget.steps": 0})
    assert rows(later)[0]["eval/reward"] == rows(whole)[-1]["eval/reward"]
    np.testing.assert_equal(covey.load(later).frozen, covey.load(whole).frozen)


def test_an_mlp_gets_true_moments_of_pixels():
    plan = architecture(screen((6, 9)), Spot.action_space, network="mlp")
    policy = Policy.new(plan, np.random.default_rng(0))
    episodes, _ = play(spot_envs(), EpisodeJob(policy, np.arange(1), None, True, False))
    assert episodes.mean.sum() == pytest.approx(54 * 200 + 10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.network": "cnn"}, "is not a network"),
        ({"model.network": "net.py"}, "needs the name of a class"),
        ({"model.args.width": 3}, "model.args is for"),
        ({"model.network": "mlp", "model.conv": [[4, 3, 1]]}, "model.conv is for"),
        ({"model.conv": [[4, 3]]}, r"\[filters, kernel, stride\]"),
        ({"model.conv": [16, 8, 4]}, r"\[filters, kernel, stride\]"),
        ({"model.conv": [[4, 3, 2], [4, 3, 1]]}, "Layer 2 of model.conv .* only 2 x 4"),
        ({"model.conv": [[10**6, 1, 1]], "model.reference": 10**5}, "GiB.*model.reference"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UsageError, match=message):
        train(spot_recipe(1), "run", changes)


def test_convolutions_need_an_image():
    with pytest.raises(UsageError, match="wrap the environment to give only its image"):
        architecture(Dict({"screen": screen((8, 8))}), network="conv")


@pytest.mark.parametrize(("fault", "message"), [("raise", "no signal"), ("exit", "killed its worker")])
def test_an_environment_that_never_gives_a_reference_stops_the_run(fault, message):
    with pytest.raises(RunError, match=message):
        train(spot_recipe(1, fault=fault), "run", {"task.on_error": "rank-last"})
