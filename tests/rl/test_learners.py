"""Each learner on a probe whose values are known, and the particulars of its rule."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covey import catalog
from covey.control.envs import spaces
from covey.control.policy.policy import Architecture, Policy
from covey.control.rollout.types import Transitions
from covey.control.task import ControlTask
from covey.recipe import loading
from covey.recipe.validation import validate
from covey.rl.learners.ppo import shuffled
from covey.rl.networks import Actor
from covey.rl.trainer import RlTrainer
from jax_toys import Probe
from runs import quick_for, slow

PROBE = f"{Path(__file__).parents[1]}/jax_toys.py:Probe"
REPLAY = {"envs": 8, "rollout": 8, "batch": 32, "warmup": 128, "lr": 0.01, "buffer": 2000}
CRITIC = REPLAY | {"critic": [32], "tau": 0.2}
ON_POLICY = {"envs": 16, "rollout": 16, "critic": [16], "scale_rewards": False, "noise": 0.3, "lr": 0.01}
SETTINGS = {
    "a2c": ON_POLICY,
    "ppo": ON_POLICY | {"epochs": 2, "batch": 100},
    "dqn": REPLAY | {"target_every": 16},
    "ddpg": CRITIC | {"noise": 0.3},
    "td3": CRITIC | {"noise": 0.3, "target_noise": 0.02},
    "sac": CRITIC | {"alpha": 0.01, "entropy_per_dimension": -2.0},
}
STATES = np.array([[-1], [1]], np.float32)


def recipe(name, discrete=False, **settings):
    task = {"name": PROBE, "args": {"discrete": discrete or name == "dqn"}}
    method = {"name": name, "discount": 0.9} | SETTINGS[name] | settings
    return validate(
        loading.read({"task": task, "method": method, "model": {"hidden": [16], "normalize": False}})
    )


def fitted(name, **settings):
    made = recipe(name, **settings)
    env, model = Probe(**made.task.args), made.model.model_dump(exclude={"init"})
    both = spaces.observation_space(env.observation_space), spaces.action_space(env.action_space)
    policy = Policy.new(Architecture.of(*both, **model), np.random.default_rng(0))
    weights = policy.weights + 0.3 * np.random.default_rng(1).standard_normal(
        policy.weights.shape, np.float32
    )
    actor = Actor(policy)
    return made.method.fitted(actor), actor.parameters(jnp.asarray(weights))


def samples(learner, *shape):
    rng = np.random.default_rng(2)
    seen, action, following = rng.uniform(-1, 1, (3, *shape, 1)).astype(np.float32)
    action = rng.integers(3, size=(*shape, 1)) if learner.name == "dqn" else action
    return Transitions(seen, action, seen[..., 0] ** 2, *(rng.random((2, *shape)) < 0.3), following)


@pytest.mark.parametrize(
    ("name", "discrete"),
    [
        *(slow(name, False) if name in ("a2c", "ddpg") else (name, False) for name in catalog.LEARNERS),
        ("ppo", True),
    ],
)
def test_it_finds_the_best_action_and_does_not_take_a_time_limit_for_the_end(name, discrete):
    steps = 500 if name == "a2c" else 150
    made = recipe(name, discrete, lr_schedule={"shape": "linear", "steps": steps, "final": 5e-4})
    task = ControlTask(made, Path())
    trainer = RlTrainer(made, task, task.first_model(None))
    for _ in range(steps):
        trainer.step()
    learner, state = trainer._learner, trainer._state.learner
    best = [1, 1] if made.task.args["discrete"] else [0.5, 0.5]
    assert trainer.model().act(STATES).ravel() == pytest.approx(best, abs=0.15)
    if name == "dqn":
        values = learner.actor(state.actor.parameters, jnp.asarray(STATES)).max(axis=1)
    elif name in ("a2c", "ppo"):
        values = learner.value(state.critic.parameters, jnp.asarray(STATES))
    else:
        values = learner.values(state.critics.parameters, STATES, jnp.full((2, 1), -0.5))[0]
    assert values.tolist() == pytest.approx([1, 10], rel=0.1)


@pytest.mark.parametrize("name", quick_for("ppo", "td3", among=catalog.LEARNERS))
def test_learners_with_other_settings_and_seeds_vmap_as_one(name):
    first, parameters = fitted(name)
    learners = [first, first.model_copy(update={"lr": 0.003, "discount": 0.5})]
    batch = samples(first, *((16, 16) if name in ("a2c", "ppo") else (32,)))

    def run(learner, key, batch=batch):
        batch = jax.tree.map(jnp.asarray, batch)
        state, metrics = learner.update(learner.init(parameters, key), batch, key, jnp.uint32(1))
        return learner.actor.weights(state.actor.parameters), metrics["critic_loss"]

    keys, alone = jax.random.split(jax.random.key(0)), jax.jit(run)
    together = jax.jit(jax.vmap(run))(jax.tree.map(lambda *x: jnp.array(x), *learners), keys)
    for row, (learner, key) in enumerate(zip(learners, keys, strict=True)):
        for both, own in zip(together, alone(learner, key), strict=True):
            # Where a gradient is near 0, rounding can turn one of Adam's steps around.
            assert np.isclose(both[row], own, atol=1e-4).mean() > 0.97
            np.testing.assert_allclose(both[row], own, atol=0.01)
    assert abs(together[0][0] - together[0][1]).max() > 1e-3
    assert alone._cache_size() == 1


def test_dqn_picks_by_the_online_network_and_values_by_the_target():
    learner, parameters = fitted("dqn")
    batch, other = samples(learner, 32), jax.tree.map(lambda x: -x[::-1], parameters)
    state = learner.init(parameters, None)._replace(target=other)
    online, target = (
        np.asarray(learner.actor(x, jnp.asarray(batch.next_observation))) for x in (parameters, other)
    )
    assert (online.argmax(axis=1) != target.argmax(axis=1)).any()
    expected = batch.reward + 0.9 * ~batch.terminated * target[np.arange(32), online.argmax(axis=1)]
    update = jax.jit(type(learner).update)
    after, metrics = update(learner, state, batch, None, 15)
    assert metrics["value"] == pytest.approx(expected.mean(), abs=1e-6)
    np.testing.assert_equal(*jax.device_get([after.target, other]))
    np.testing.assert_equal(*jax.device_get([update(learner, state, batch, None, 16)[0].target, parameters]))


def test_epsilon_falls_over_its_samples_and_never_rises():
    falling, zero = (fitted("dqn", epsilon_samples=640, epsilon=first)[0] for first in (1, 0))
    assert [falling.at(jnp.uint32(step)).epsilon for step in (0, 5, 99)] == pytest.approx([1, 0.52, 0.04])
    assert zero.at(jnp.uint32(99)).epsilon == 0


def test_td3_takes_the_lower_critic_at_a_clipped_action_and_delays_the_policy():
    learner, parameters = fitted("td3", target_noise=1e6, target_clip=0.7)
    batch, key = samples(learner, 32), jax.random.key(0)
    state = learner.init(parameters, key)
    action = learner.actor.action(parameters, jnp.asarray(batch.next_observation))
    action = np.clip(action + 0.7 * np.sign(jax.random.normal(key, action.shape)), -1, 1)
    lower = np.minimum(*learner.values(state.target_critics, batch.next_observation, action))
    update = jax.jit(type(learner).update)
    (waiting, metrics), (moved, _) = (update(learner, state, batch, key, count) for count in (0, 1))
    assert metrics["value"] == pytest.approx(
        (batch.reward + 0.9 * ~batch.terminated * lower).mean(), abs=1e-6
    )
    old, same, new = (learner.actor.weights(x.actor.parameters) for x in (state, waiting, moved))
    assert (old == same).all() and (old != new).any()
    np.testing.assert_allclose(learner.actor.weights(moved.target_actor), 0.8 * old + 0.2 * new, atol=1e-6)


def test_ppo_gains_nothing_past_the_clip_and_loses_in_full():
    learner, _ = fitted("ppo")
    advantage = jnp.array([1.0, 1, -1, -1])
    batch = type("Batch", (), {"advantage": advantage, "log_prob": jnp.zeros(4)})
    log_ratio = jnp.log(jnp.array([1.5, 0.5, 1.5, 0.5]))
    gradient = jax.grad(lambda log_prob: learner.objective(batch, log_prob)[0])(log_ratio)
    np.testing.assert_allclose(gradient * 4 * advantage.std(ddof=1), [0, 0.5, -1.5, 0], atol=1e-6)


def test_ppo_shuffles_every_sample_to_every_place_alike():
    orders = np.asarray(jax.vmap(lambda key: shuffled(key, 8))(jax.random.split(jax.random.key(0), 4000)))
    assert (np.sort(orders) == np.arange(8)).all()
    assert (orders[..., None] == np.arange(8)).mean(axis=0) == pytest.approx(
        np.full((8, 8), 1 / 8), abs=0.025
    )


def test_a_clipped_action_can_be_pulled_back_but_not_pushed_further():
    learner, parameters = fitted("ppo")
    beyond = [parameters[0], (0 * parameters[1][0], jnp.array([3.0]))]
    for sign, expected in ((1, 1), (-1, 0)):
        gradient = jax.grad(lambda x, sign=sign: sign * learner.actor.action(x, jnp.ones((1, 1))).sum())(
            beyond
        )
        assert gradient[1][1] == expected
