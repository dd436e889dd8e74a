"""The `jax:` environments against Gymnasium itself."""

import gymnasium
import jax
import numpy as np
import pytest
from scipy.stats import ks_2samp

from covey import UsageError
from covey.control.envs.spaces import action_space, observation_space
from covey.control.jax_envs.classic import CLASSIC
from covey.control.jax_envs.registry import check, open_environment
from covey.recipe.settings import EnvironmentSettings

PI = np.pi
# The lowest and highest states to try. They reach past every wall, goal and speed limit.
REGIONS = {
    "CartPole-v1": ([-2.6, -3, -0.25, -3], [2.6, 3, 0.25, 3]),
    "Pendulum-v1": ([-PI, -8], [PI, 8]),
    "Acrobot-v1": ([-PI, -PI, -4 * PI, -9 * PI], [PI, PI, 4 * PI, 9 * PI]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
CASES = [(name, {}) for name in CLASSIC] + [
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Pendulum-v1", {"g": 3}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": -0.03}),
]


def opened(name, **args):
    return open_environment(EnvironmentSettings(name=f"jax:{name}", args=args))


def stepper(env):
    def step(state, action):
        state, reward, done = env.step(state, action)
        return state, env.observe(state), reward, done

    return step


@pytest.mark.parametrize(("name", "args"), CASES)
def test_a_step_from_any_state_equals_gymnasiums(name, args):
    env, theirs = opened(name, **args)[0], gymnasium.make(name, **args).unwrapped
    low, high = np.array(REGIONS[name])
    margin = (high - low) / 50  # so that some states lie on the very edge
    rng = np.random.default_rng(0)
    states = rng.uniform(low - margin, high + margin, (2000, len(low))).clip(low, high).astype(np.float32)
    if isinstance(theirs.action_space, gymnasium.spaces.Discrete):
        actions = rng.integers(theirs.action_space.n, size=len(states), dtype=np.int32)
    else:
        actions = rng.uniform(-3, 3, (len(states), 1)).astype(np.float32)  # past the bounds too
    expected = []
    for state, action in zip(states, actions, strict=True):
        theirs.reset(seed=0)
        theirs.state = state.astype(np.float64)
        expected.append(theirs.step(action)[:3])
    observations, rewards, ended = map(np.array, zip(*expected, strict=True))

    _, observation, reward, done = jax.jit(jax.vmap(stepper(env)))(tuple(states.T), actions)
    # At full speed one of Acrobot's steps is several turns long, and magnifies float32's rounding.
    tolerance = 5e-3 if name == "Acrobot-v1" else 2e-6
    np.testing.assert_allclose(observation, observations, atol=tolerance)
    assert np.median(abs(observation - observations)) < 2e-6
    np.testing.assert_allclose(reward, rewards, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(done, ended)
    assert ended.any() == (name != "Pendulum-v1")


@pytest.mark.parametrize("name", CLASSIC)
def test_an_episode_follows_gymnasiums(name):
    env, theirs = opened(name)[0], gymnasium.make(name)
    theirs.reset(seed=1)
    theirs.action_space.seed(1)
    state, step = tuple(np.float32(theirs.unwrapped.state)), jax.jit(stepper(env))
    for _ in range(100):
        action = theirs.action_space.sample()
        expected, earned, ended, *_ = theirs.step(action)
        state, observation, reward, done = step(state, action)
        np.testing.assert_allclose([*observation, reward, done], [*expected, earned, ended], atol=1e-3)
        if ended:
            break


@pytest.mark.parametrize("name", CLASSIC)
def test_spaces_limit_and_starts_are_gymnasiums(name):
    (env, description, files), theirs = opened(name), gymnasium.make(name)
    assert (env.observation_space, env.action_space) == (theirs.observation_space, theirs.action_space)
    assert description.observations == observation_space(theirs.observation_space)
    assert description.actions == action_space(theirs.action_space)
    assert (env.max_episode_steps, files) == (theirs.spec.max_episode_steps, [])

    keys = jax.random.split(jax.random.key(0), 2000)
    ours = np.array(jax.jit(jax.vmap(lambda key: env.observe(env.reset(key))))(keys))
    starts = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    assert (ks_2samp(ours, starts, method="asymp").pvalue > 1e-3).all()
    np.testing.assert_allclose(np.cov(ours.T), np.cov(starts.T), atol=0.15 * starts.var(axis=0).max())


def test_the_time_limit_is_an_argument():
    assert opened("CartPole-v1", max_episode_steps=7)[0].max_episode_steps == 7
    assert opened("CartPole-v1")[0].max_episode_steps == 500


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("jax:cartpole", {}, 'Did you mean "CartPole-v1"'),
        ("jax:Hopper-v5", {}, 'Did you mean "mjx:Hopper-v5"'),
        ("jax:Breakout", {}, "Choose from: Acrobot-v1, "),
        ("jax:mine.py:Mine", {}, 'Write "file.py:Name" for your own covey.JaxEnv'),
        ("jax:MountainCar-v0", {"goal_velocty": 1}, 'goal_velocty is not an argument .* "goal_velocity"'),
        ("jax:CartPole-v1", {"sutton_barto_reward": "no"}, "sutton_barto_reward .* wrong kind"),
        ("jax:CartPole-v1", {"max_episode_steps": 0}, "max_episode_steps = 0 must be a whole number"),
    ],
)
def test_a_mistaken_task_is_refused_with_the_way_out(name, args, message):
    with pytest.raises(UsageError, match=message):
        check(EnvironmentSettings(name=name, args=args))
