"""`playground:` against Playground itself. Only the dm_control suite, since the others download robots."""

import subprocess
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest

import covey
from covey import UsageError
from covey.control.device import physics
from covey.control.jax_envs import registry
from covey.recipe.settings import ComputeSettings, EnvironmentSettings
from covey.recipe.validation import validate
from covey.run import migration
from covey.run.folder import RunFolder
from runs import rows, train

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


def gravity_randomizer(model, keys):
    """It has the form of Playground's own, whose robots would have to be downloaded."""
    gravity = jax.vmap(lambda key: model.opt.gravity * jax.random.uniform(key, maxval=3))(keys)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"opt.gravity": 0})
    return model.tree_replace({"opt.gravity": gravity}), axes


@pytest.mark.slow
@pytest.mark.parametrize("warp_batch", [0, 8])
def test_each_episode_keeps_the_model_that_the_randomiser_drew_for_it(monkeypatch, warp_batch):
    from mujoco_playground import registry as playground

    monkeypatch.setattr(playground, "get_domain_randomizer", lambda _: gravity_randomizer)

    def gained_speed(settings):
        env = registry.open_environment(settings, warp_batch)[0]

        def episode(key):
            first = env.reset(key)
            last = env.step(env.step(first, np.zeros(1))[0], np.zeros(1))[0]
            return last.data.qvel[0] - first.data.qvel[0], first.info.get("covey_model")

        return jax.jit(jax.vmap(episode), compiler_options=QUICK)(jax.random.split(jax.random.key(0), 8))

    drawn, models = gained_speed(task("PendulumSwingup"))
    plain, _ = gained_speed(task("PendulumSwingup").model_copy(update={"randomize": False}))
    factors = models["opt.gravity"][:, 2] / -9.81
    assert factors.std() > 0.3
    np.testing.assert_allclose(drawn, factors * plain, rtol=0.03, atol=0.01)


def test_a_run_from_before_the_randomisers_goes_on_without_them():
    tables = {"task": {"name": "playground:Go1Getup"}}
    assert validate(tables).task.randomize and not validate(migration.completed(tables)).task.randomize


@pytest.mark.slow
def test_a_run_moves_between_warp_and_jax_and_scores_the_same():
    tables = {
        "task": {"name": "playground:HopperStand", "args": {"episode_length": 10}},
        "method": {"name": "ppo", "envs": 4, "rollout": 16},
        "eval.episodes": 16,
    }
    run = train(tables, "run", {"budget.steps": 1, "compute.physics": "warp", "compute.workers": 1})
    assert "warp-lang" in RunFolder(run).provenance().versions
    on_jax = {"compute.physics": "jax"}
    assert covey.evaluate(run, on_jax).reward == pytest.approx(rows(run)[-1]["eval/reward"], rel=0.05)
    assert rows(covey.resume(run, on_jax | {"budget.steps": 2}, progress=False))[-1]["step"] == 2


@pytest.mark.slow
def test_an_episode_whose_contacts_overflow_warps_buffer_fails():
    env = registry.open_environment(task("HopperStand", njmax=1), warp_batch=16)[0]
    states = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 16))
    assert np.isnan(jax.jit(jax.vmap(env.step))(states, np.ones((16, 4)))[1]).any()


@pytest.mark.parametrize("name", ["PandaPickCube", "AlohaSinglePegInsertion"])
def test_warps_buffers_have_the_room_for_each_episode_that_playground_trains_with(monkeypatch, name):
    from mujoco_playground import registry as playground
    from mujoco_playground.config.manipulation_params import brax_ppo_config

    monkeypatch.setattr(playground, "load", load := Mock(side_effect=FileNotFoundError))  # it would download
    with pytest.raises(UsageError):
        registry.open_environment(task(name), warp_batch=64)
    config, theirs = load.call_args.args[1], playground.get_default_config(name)
    assert config.naconmax == 64 * theirs.naconmax / brax_ppo_config(name).num_envs
    assert config.get("naccdmax", config.naconmax) == config.naconmax  # Warp refuses a larger one


def test_a_gpu_falls_back_to_jax_if_warp_fails(monkeypatch, caplog):
    def open_environment(task, warp_batch=0):
        if warp_batch:
            raise RuntimeError("no such kernel")
        return "env", "description", []

    monkeypatch.setattr(physics, "open_environment", open_environment)
    settings, gpu = task("CartpoleBalance"), SimpleNamespace(platform="gpu")
    assert not physics.open_task(settings, ComputeSettings(), gpu, 2).on_warp
    assert "MuJoCo Warp failed: no such kernel" in caplog.text
    with pytest.raises(UsageError, match="cannot run this task: no such kernel"):
        physics.open_task(settings, ComputeSettings(physics="warp"), gpu, 2)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("CartPoleBalanse", {}, 'Did you mean "CartpoleBalance"'),
        ("CartpoleBalance", {"episode_lenght": 5}, 'Did you mean "episode_length"'),
        ("CartpoleBalance", {"vision_config": {"nword": 5}}, 'Did you mean "vision_config.nworld"'),
        ("CartpoleBalance", {"ctrl_dt": "fast"}, 'ctrl_dt = "fast" is of the wrong kind'),
        ("CartpoleBalance", {"action_repeat": 0}, "must be 1 or more"),
        ("CartpoleBalance", {"impl": "cpp"}, 'neither "jax" nor "warp"'),
        ("CartpoleBalance", {"vision": True}, "Leave task.args.vision out"),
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
