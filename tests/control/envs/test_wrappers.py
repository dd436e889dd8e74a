"""Gymnasium's normalising wrappers, against the environment inside them."""

from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import wrappers
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

import covey
import fickle
from covey import UsageError
from covey.control.envs import registry
from covey.control.envs.wrappers import action_space, bypass_normalizers
from covey.control.policy.policy import Architecture, Policy
from covey.control.task import ControlTask
from covey.recipe import loading
from covey.recipe.settings import EnvironmentSettings
from covey.recipe.validation import validate
from runs import TOYS, recipe, rows, train

CLEANRL = f"{TOYS.with_name('fickle.py')}:cleanrl"


def episode(env):
    seen, rewards = [env.reset(seed=3)[0]], []
    for action in np.linspace(-1, 1, 5, dtype=np.float32):
        observation, reward, *_ = env.step(action[None])
        seen, rewards = [*seen, observation], [*rewards, reward]
    return np.array(seen), np.array(rewards)


def transformed(function, shape=(2,)):
    return lambda env: wrappers.TransformObservation(env, function, gymnasium.spaces.Box(-9, 9, shape))


def rewarded(function):
    return lambda env: wrappers.TransformReward(env, function)


def stepping(observation=lambda x: x, reward=lambda x: x):
    class TransformStep(gymnasium.Wrapper):
        def step(self, action):
            seen, earned, *rest = self.env.step(action)
            return observation(seen), reward(earned) - abs(action[0] - self.np_random.uniform()), *rest

    return TransformStep


def stacked(env):
    return wrappers.FrameStackObservation(env, 2)


def wrapped(*layers):
    env = fickle.Walk()
    for layer in layers:
        env = layer(env)
    return env


HALVED, FIRST = rewarded(lambda x: x / 2), transformed(lambda x: x[:1], (1,))
CAPPED, MASKED = transformed(lambda x: np.minimum(x, 50)), transformed(lambda x: x * [1, 0])


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([NormalizeReward, NormalizeObservation, wrappers.RecordEpisodeStatistics], []),
        ([NormalizeObservation, transformed(np.tanh), NormalizeReward, rewarded(np.sign)], []),
        ([NormalizeReward, lambda env: wrappers.ClipReward(env, 0, 1)], []),
        ([HALVED, CAPPED, NormalizeReward, NormalizeObservation], [HALVED, CAPPED]),
        ([NormalizeObservation, HALVED, stacked], [HALVED, stacked]),
        ([NormalizeReward, CAPPED], [CAPPED]),
        ([NormalizeObservation, MASKED, FIRST], [MASKED, FIRST]),
        ([NormalizeObservation, NormalizeReward, stepping()], [stepping()]),
        ([NormalizeReward, stepping(observation=np.tanh)], [stepping(observation=np.tanh)]),
    ],
)
def test_normalisers_and_their_clips_are_bypassed_and_other_wrappers_stay(given, meant):
    bypass_normalizers(env := wrapped(*given))
    for got, expected in zip(episode(env), episode(wrapped(*meant)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_a_frozen_normaliser_is_part_of_the_task():
    env = wrapped(NormalizeObservation)
    env.update_running_mean, env.obs_rms.mean = False, np.array([50.0, 0.0])
    bypass_normalizers(env)
    np.testing.assert_allclose(episode(env)[0], episode(wrapped())[0] - [50, 0], atol=1e-6)


@pytest.mark.parametrize(
    "layers",
    [
        [NormalizeReward, rewarded(lambda x: x - 1)],
        [NormalizeObservation, transformed(lambda x: np.clip(x, -5, 5)[:1], (1,))],
        [NormalizeObservation, stepping(observation=lambda x: np.clip(x, -5, 5))],
        [NormalizeReward, stepping(reward=lambda x: max(x, -5))],
    ],
)
def test_a_wrapper_that_needs_normalised_values_is_refused(layers):
    with pytest.raises(UsageError, match=r"Remove Normalize\w+, and write Transform"):
        bypass_normalizers(wrapped(*layers))


def test_a_registered_spec_may_hold_the_wrappers(monkeypatch):
    spec = NormalizeReward(NormalizeObservation(gymnasium.make("Pendulum-v1"))).spec
    monkeypatch.setitem(gymnasium.registry, "Normalized-v0", spec)
    envs, _ = registry.find(EnvironmentSettings(name="gym:Normalized-v0")).open(1, 1, lambda _: None)
    envs.reset(np.zeros(1, np.int32), np.zeros(1, np.int64))
    np.testing.assert_equal(episode(envs.environment(0)), episode(gymnasium.make("Pendulum-v1")))


def test_clipped_actions_have_their_bounds_unless_a_wrapper_changes_them_first():
    assert action_space(fickle.cleanrl()) == fickle.Walk.action_space
    env = wrappers.TransformAction(wrapped(wrappers.ClipAction), lambda x: x / 10, None)
    assert not action_space(env).is_bounded()


def test_the_score_is_that_of_the_export_on_the_bare_environment():
    run = train(recipe(CLEANRL, steps=4), "run", {"method.lr": 1.0})
    covey.export(run, Path("policy.onnx"))
    session, env, total, largest = onnxruntime.InferenceSession("policy.onnx"), fickle.Walk(), 0, 0
    for seed in range(4):
        observation, _ = env.reset(seed=seed)
        for _ in range(7):
            (action,) = session.run(None, {"observation": np.float32([observation])})[0]
            observation, reward, *_ = env.step(action)
            total, largest = total + reward, max(largest, abs(action[0]))
    assert largest == 1
    assert rows(run)[-1]["eval/reward"] == pytest.approx(total / 4, rel=1e-4)


def test_a_saved_policy_that_leaves_clipping_to_the_environment_fits():
    checked = validate(loading.read(recipe(CLEANRL)))
    with closing(ControlTask(checked, Path.cwd())) as task:
        bounded = task.first_model(None).architecture
        actions = bounded.actions.model_copy(update={"low": (-np.inf,), "high": (np.inf,)})
        saved = Policy.new(Architecture(**dict(bounded) | {"actions": actions}), np.random.default_rng(0))
        assert task.evaluate(task.first_model(saved)).reward < 0
