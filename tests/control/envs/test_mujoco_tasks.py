"""The tuned path against Gymnasium itself."""

import dataclasses
import inspect
from pkgutil import resolve_name

import gymnasium
import numpy as np
import pytest

from covey import UsageError, catalog
from covey.control.envs import registry
from covey.recipe.settings import EnvironmentSettings

RUNNER = {"forward_reward_weight": 2.0, "ctrl_cost_weight": 0.3, "reset_noise_scale": 0.02, "frame_skip": 3}
RUNNER |= {"exclude_current_positions_from_observation": False}
LEGGED = RUNNER | {"healthy_reward": 0.5}
CASES = [(name, {}) for name in catalog.STOCK_ROBOTS] + [
    ("HalfCheetah-v5", RUNNER),
    ("Swimmer-v5", RUNNER | {"max_episode_steps": 7}),
    ("Hopper-v5", LEGGED | {"healthy_state_range": [-3, 3], "healthy_angle_range": [-5, 0.1]}),
    ("Hopper-v5", {"terminate_when_unhealthy": False, "healthy_z_range": [1.1, 2], "max_episode_steps": 90}),
    ("Walker2d-v5", LEGGED | {"healthy_z_range": [1.1, 1.4], "healthy_angle_range": [-0.3, 0.3]}),
    (
        "Ant-v5",
        LEGGED | {"contact_cost_weight": 0.1, "contact_force_range": [-5, 9], "healthy_z_range": [0.4, 1]},
    ),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "max_episode_steps": 50}),
    ("Humanoid-v5", LEGGED | {"contact_cost_range": [0.1, 0.5], "contact_cost_weight": 1e-5}),
    ("Humanoid-v5", {"include_cinert_in_observation": False, "include_qfrc_actuator_in_observation": False}),
    ("Humanoid-v5", {"include_cvel_in_observation": False, "include_cfrc_ext_in_observation": False}),
    ("InvertedDoublePendulum-v5", {"healthy_reward": 2.0, "frame_skip": 1}),
]


def find(name, **args):
    return registry.find(EnvironmentSettings(name=f"gym:{name}", args=args))


@pytest.mark.parametrize(("name", "args"), CASES)
def test_every_step_equals_gymnasiums(name, args):
    batched, _ = find(name, **args).open(size=4, threads=2, heartbeat=lambda _: None)
    assert batched.description.threaded
    envs = [gymnasium.make(name, **args) for _ in range(3)]
    space, rng = envs[0].action_space, np.random.default_rng(0)
    assert batched.description.actions.low == tuple(space.low)
    assert batched.description.actions.high == tuple(space.high)

    for seeds in ([0, 1, 2**31 - 1], [5, 5, 6]):  # twice, so that an environment's past would show
        live = np.arange(3, dtype=np.int32)
        first = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        np.testing.assert_array_equal(batched.reset(live, np.array(seeds)).features, first)
        rewards = []
        while len(live):
            actions = rng.uniform(space.low, space.high, (len(live), *space.shape)).astype(np.float32)
            theirs = [envs[env_id].step(action) for env_id, action in zip(live, actions, strict=True)]
            observations, reward, terminated, truncated, _ = zip(*theirs, strict=True)
            ours = batched.step(live, actions)
            np.testing.assert_array_equal(ours.features, observations)
            assert (tuple(ours.terminated), tuple(ours.truncated)) == (terminated, truncated)
            rewards += reward
            if (ended := ours.terminated | ours.truncated).any():
                live = live[~ended]
        np.testing.assert_allclose(batched.rewards().reward, rewards, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", catalog.STOCK_ROBOTS)
def test_defaults_are_gymnasiums(name):
    theirs = inspect.signature(resolve_name(gymnasium.spec(name).entry_point)).parameters
    for field in dataclasses.fields(resolve_name(catalog.STOCK_ROBOTS[name])):
        assert field.default == theirs[field.name].default, field.name


def test_other_arguments_take_the_general_path_and_say_so(caplog):
    source = find("Ant-v5", main_body=2, healthy_reward=3.0)
    batched, _ = source.open(size=1, threads=1, heartbeat=lambda _: None)
    assert not batched.description.threaded
    assert source.survival_bonus == 3.0
    assert caplog.messages == ["Ant-v5 takes the slower general path: the tuned one lacks main_body."]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("HalfCheetah-v1", "HalfCheetah-v5"),
        ("HalfCheetah-v3", "HalfCheetah-v5"),
        ("Hoper-v5", "Hopper-v5"),
        ("hopper", "Hopper-v5"),
        ("CartPole-v9", "CartPole-v1"),
    ],
)
def test_an_unknown_environment_points_to_the_right_one(name, meant):
    with pytest.raises(UsageError, match=f'Did you mean "{meant}"'):
        find(name)


def test_a_misspelt_argument_is_named():
    with pytest.raises(UsageError, match='Did you mean "ctrl_cost_weight"'):
        find("Hopper-v5", ctrl_cost_wieght=1)
