"""`playground:` against Playground itself. Only the dm_control suite, since the others download robots."""

import subprocess

import jax
import numpy as np
import pytest

from covey import UsageError
from covey.control.jax_envs import registry
from covey.recipe.settings import EnvironmentSettings

QUICK = {"xla_backend_optimization_level": 0}


def task(name, **args):
    return EnvironmentSettings(name=f"playground:{name}", args=args)


def test_a_step_is_playgrounds_own_repeated():
    from mujoco_playground import registry as playground

    env, description, _ = registry.open_environment(
        task("PendulumSwingup", action_repeat=3, episode_length=10, ctrl_dt=0.03)
    )
    theirs = playground.load("PendulumSwingup", config_overrides={"impl": "jax", "ctrl_dt": 0.03})
    assert env.max_episode_steps == 4
    assert description.observations.shape == (theirs.observation_size,)
    action = np.array([0.7], np.float32)

    def both(seed):
        state, reward, done = env.step(env.reset(jax.random.key(seed)), action)
        first = theirs.reset(jax.random.PRNGKey(seed))
        last, rewards = jax.lax.scan(lambda s, _: (s := theirs.step(s, action), s.reward), first, length=3)
        return (env.observe(state), reward, done), (last.obs, rewards.sum(), last.done)

    compiled = jax.jit(both, compiler_options=QUICK)
    ours, expected = zip(*(map(np.hstack, compiled(seed)) for seed in range(200)), strict=True)
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    assert np.max(expected, axis=0)[-2] == 3  # some start upright, and earn 1 three times


def test_the_policy_sees_only_the_state_and_earns_nothing_past_the_end(monkeypatch):
    from mujoco_playground import State
    from mujoco_playground import registry as playground

    class Countdown:
        action_size = 1

        def reset(self, key):
            return State(3.0, {"state": np.zeros(2), "privileged_state": np.zeros(5)}, 0.0, 0.0, {}, {})

        def step(self, state, action):
            return state.replace(data=state.data - 1, reward=state.data, done=1.0 * (state.data == 2))

    monkeypatch.setattr(playground, "load", lambda *_: Countdown())
    env, description, _ = registry.open_environment(task("CartpoleBalance", action_repeat=3))
    assert description.observations.shape == (2,)
    assert env.step(env.reset(jax.random.key(0)), np.zeros(1))[1:] == (3 + 2, True)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("CartPoleBalanse", {}, 'Did you mean "CartpoleBalance"'),
        ("CartpoleBalance", {"episode_lenght": 5}, 'Did you mean "episode_length"'),
        ("CartpoleBalance", {"vision_config": {"nword": 5}}, 'Did you mean "vision_config.nworld"'),
        ("CartpoleBalance", {"ctrl_dt": "fast"}, 'ctrl_dt = "fast" is of the wrong kind'),
        ("CartpoleBalance", {"action_repeat": 0}, "must be 1 or more"),
        ("CartpoleBalance", {"impl": "warp"}, "needs MJX's Warp backend"),
    ],
)
def test_a_mistaken_task_is_refused_with_the_way_out(name, args, message):
    with pytest.raises(UsageError, match=message):
        registry.check(task(name, **args))


def test_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.setattr("covey.catalog.find_spec", lambda _: None)
    with pytest.raises(UsageError, match=r"pip install 'covey\[playground\]'"):
        registry.check(task("CartpoleBalance"))


def test_a_failed_download_says_what_it_needs(monkeypatch, capsys):
    from mujoco_playground import registry as playground

    def load(*_):
        print("Downloading...")
        raise subprocess.CalledProcessError(128, ["git", "clone"])

    monkeypatch.setattr(playground, "load", load)
    with pytest.raises(UsageError, match="clones the MuJoCo Menagerie"):
        registry.open_environment(task("Go1Getup"))
    assert not capsys.readouterr().out
