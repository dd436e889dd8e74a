"""model.memory and model.history."""

import jax
import numpy as np
import pytest
import torch
from gymnasium.wrappers import FrameStackObservation

import covey
import exports
from covey import UsageError
from covey.control.envs.spaces import Space
from covey.control.policy.policy import Architecture, Policy
from covey.recipe.settings import PolicySettings
from covey.rl.networks import Actor
from runs import (
    STRATEGIES,
    TOYS,
    assert_resumes_exactly,
    quick_for,
    recipe,
    rows,
    slow,
    small_recipe,
    timeless,
    train,
)

RECALL, TARGET = f"{TOYS.with_name('puzzles.py')}:Recall", f"{TOYS.with_name('jax_toys.py')}:Target"
TRACK = f"{TOYS}:Track"


def recurrent_policy():
    settings = PolicySettings(memory=5, normalize=False).model_dump(exclude={"init"})
    actions = Space(kind="Box", shape=(2,), low=(-np.inf,) * 2, high=(np.inf,) * 2)
    policy = Policy.new(
        Architecture.of(Space(kind="Box", shape=(3,)), actions, **settings), np.random.default_rng(0)
    )
    noise = np.random.default_rng(1).normal(0, 0.2, policy.weights.size).astype(np.float32)
    return policy.trained(policy.weights + noise, policy.moments)


def in_torch(policy, sequences):
    """Return the outputs of PyTorch's RNN and a linear layer, and the recurrent matrix."""
    (cell, bias), (matrix, last) = ([*map(torch.tensor, x)] for x in policy.network.layers(policy.weights))
    rnn, x = torch.nn.RNN(3, 5), torch.tensor(sequences)
    rnn.load_state_dict(
        {"weight_ih_l0": cell[:3].T, "weight_hh_l0": cell[3:].T, "bias_ih_l0": bias, "bias_hh_l0": 0 * bias}
    )
    return torch.cat([x, rnn(x)[0]], 2) @ matrix + last, rnn.weight_hh_l0


def test_a_recurrent_policy_acts_as_pytorchs_rnn():
    policy, sequences = recurrent_policy(), np.random.default_rng(2).normal(size=(6, 4, 3)).astype(np.float32)
    state = None
    for batch, expected in zip(sequences, in_torch(policy, sequences)[0].detach(), strict=True):
        actions, state = policy.act_with_state(batch, state)
        np.testing.assert_allclose(actions, expected, atol=1e-5)
    with pytest.raises(UsageError, match="act_with_state"):
        policy.act(sequences[0])


def test_the_gradient_goes_back_through_an_episode_and_no_further():
    policy, sequences = recurrent_policy(), np.random.default_rng(2).normal(size=(6, 2, 3)).astype(np.float32)
    expected = 0
    for episode in (sequences[:4], sequences[4:]):
        outputs, recurrent = in_torch(policy, episode)
        expected += torch.autograd.grad((outputs**2).sum(), recurrent)[0].numpy().T
    actor, follows = Actor(policy), np.tile(~np.isin(np.arange(6), [0, 4])[:, None], 2)
    recorded = np.concatenate([sequences, np.where(follows[..., None], 9, np.zeros(5, np.float32))], axis=2)
    gradient = jax.grad(lambda x: (actor.unrolled(x, jax.numpy.asarray(recorded), follows) ** 2).sum())
    np.testing.assert_allclose(gradient(actor.parameters(policy.weights))[0][0][3:], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("method", "model", "steps"),
    [
        ({"name": "auto-es"}, {"memory": 8}, 40),
        ({"name": "ppo", "rollout": 32, "lr": 3e-3, "discount": 0.5}, {"memory": 8}, 8),
        ({"name": "dqn", "discount": 0.5}, {"history": 2, "hidden": [16]}, 10),
        slow({"name": "a2c", "discount": 0.5, "lr": 3e-3}, {"memory": 8}, 300),
    ],
)
def test_a_task_that_needs_memory_is_learnt_and_the_export_remembers(method, model, steps):
    run = train(recipe(RECALL, steps) | {"method": method, "model": model}, "run", {"eval.every": 0})
    assert rows(run)[-1]["eval/reward"] > 0.95
    assert exports.mean_reward(run, 4) == pytest.approx(rows(run)[-1]["eval/reward"])


CASES = {
    f"{method} {backend}": (task, method, model)
    for backend, task in (("host", TRACK), ("device", TARGET))
    for methods, model in (
        ("ars auto-es ppo a2c pbt", {"memory": 3, "history": 2}),
        ("sac erl", {"history": 3}),
    )
    for method in methods.split()
}


@pytest.mark.parametrize("case", quick_for("ars device", "ppo host", among=CASES))
def test_a_resume_is_exact_and_the_export_earns_what_was_evaluated(case):
    task, method, model = CASES[case]
    run = assert_resumes_exactly(small_recipe(task, method, model=model))
    assert exports.mean_reward(run, 4) == pytest.approx(rows(run)[-1]["eval/reward"], abs=1e-4)


@pytest.mark.parametrize("method", quick_for("openes", among=STRATEGIES))
def test_every_strategy_moves_the_recurrent_weights_on_a_device(method):
    low_rank = {"method.rank": 1} if method == "openes" else {}
    run = train(recipe(TARGET, 3, method), "run", {"model.memory": 2, "model.hidden": []} | low_rank)
    assert (covey.load(run).weights[:8] != covey.load(run, step=0).weights[:8]).any()


def test_a_history_is_gymnasiums_frame_stack():
    wrapper = {"name": FrameStackObservation.__name__, "args": {"stack_size": 3}}
    own = train(small_recipe(TRACK, "ppo", model={"history": 3}), "own")
    assert timeless(own) == timeless(
        train(small_recipe(TRACK, "ppo"), "wrapped", {"task.wrappers": [wrapper]})
    )


def test_a_history_of_screens_goes_through_the_convolutions():
    task = f"{TOYS.with_name('screens.py')}:Spot"
    run = train(small_recipe(task, "ars", 2, {"history": 2, "reference": 4}), "run")
    assert covey.load(run).architecture.conv
    assert exports.mean_reward(run, 4) == pytest.approx(rows(run)[-1]["eval/reward"], abs=1e-4)


@pytest.mark.parametrize("method", ["dqn", "sac", "erl"])
def test_a_method_that_cannot_train_memory_is_refused(method):
    with pytest.raises(UsageError, match=r"cannot train a policy with model\.memory.*model\.history"):
        train(small_recipe(TRACK, method, model={"memory": 4}), "run")


def test_so_is_a_start_from_a_policy_that_has_memory():
    first = train(small_recipe(TRACK, "ars", 0, {"memory": 4}), "first")
    with pytest.raises(UsageError, match="model to start from has memory"):
        train(small_recipe(TRACK, "sac"), "run", {"model.init": str(first)})
    assert covey.evaluate(first).reward == rows(first)[0]["eval/reward"]
