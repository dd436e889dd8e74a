"""`mjx:` against Gymnasium and the host path. benchmarks/mjx_robots.py steps the other stock robots."""

import gymnasium
import jax
import mujoco
import numpy as np
import pytest
from scipy.stats import kstest

import covey
from covey import UsageError, catalog
from covey.control.envs import robot
from covey.control.envs.robot_batch import RobotBatch
from covey.control.envs.spaces import action_space, observation_space
from covey.control.jax_envs.registry import check, open_environment
from covey.recipe.settings import EnvironmentSettings
from runs import ROOT, slow

QUICK = {"xla_backend_optimization_level": 0}  # a fraction of the time to compile

TUMBLER = """
<mujoco>
  <option timestep="0.01" integrator="RK4"/>
  <size nuserdata="1"/>
  <worldbody>
    <geom type="plane" size="1 1 1" friction="0.01"/>
    <body pos="0 0 0.105">
      <freejoint/>
      <geom size="0.1" mass="1"/>
      <body pos="0 0 0.2">
        <joint name="neck" type="ball"/>
        <geom type="box" pos="0 0 0.1" size="0.02 0.05 0.1" mass="0.3" contype="0" conaffinity="0"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="neck" gear="0.1 0.2 0"/></actuator>
</mujoco>
"""
RAIL = """
<mujoco>
  {}
  <worldbody><body><joint name="rail" type="slide" axis="1 0 0"/><geom size="0.1"/></body></worldbody>
  <actuator><general joint="rail" dyntype="filter" dynprm="0.01"/></actuator>
  <sensor><jointvel joint="rail"/></sensor>
</mujoco>
"""


class Built(covey.Robot):
    """It starts as it is told to, and observes all of its fields."""

    frame_skip = 3

    def __init__(self, text=None, option="", fields=("qpos", "qvel"), start=None, numpy=False):
        self.model = mujoco.MjModel.from_xml_string(text or RAIL.format(option))
        self.fields, self.start, self.numpy = fields, start or {}, numpy

    def reset(self, random):
        return self.start

    def observe(self, data):
        xp = np if self.numpy else self.xp
        return xp.concatenate([getattr(data, name).reshape(len(data.qpos), -1) for name in self.fields], 1)

    def reward(self, before, after, action):
        return {"moved": after.qpos[:, 0] - before.qpos[:, 0], "wage": 1}


def opened(name=f"{__file__}:Built", warp_batch=0, **args):
    return open_environment(EnvironmentSettings(name=f"mjx:{name}", args=args), warp_batch)


def stepper(env):
    def step(state, action):
        state, parts, done = env.step(state, action)
        return state, env.observe(state), sum(parts.values()), done

    return jax.jit(step, compiler_options=QUICK)


def first_state(env):
    return jax.jit(env.reset, compiler_options=QUICK)(jax.random.key(0))


def assert_follows_the_host(env, args, steps):
    host, env_id = RobotBatch(Built(**args), 1, 1, lambda _: None), np.zeros(1, np.int32)
    state, step = first_state(env), stepper(env)
    seen = [host.reset(env_id, np.zeros(1, int)).features[0]]
    np.testing.assert_allclose(env.observe(state), seen[0], atol=1e-5)
    for action in np.random.default_rng(0).uniform(-1, 1, (steps, 1)).astype(np.float32):
        state, observation, reward, done = step(state, action)
        seen.append(host.step(env_id, action[None]).features[0])
        np.testing.assert_allclose(observation, seen[-1], rtol=1e-3, atol=1e-3)
        assert (reward, done) == (pytest.approx(host.rewards().reward[0], abs=1e-5), False)
    return state, step, np.array(seen)


@pytest.mark.parametrize("warp_batch", [0, slow(1)])
def test_hopper_follows_gymnasium_until_it_falls(warp_batch):
    args = {"ctrl_cost_weight": 0.1, "healthy_angle_range": [-0.8, 0.8]}
    (env, description, _), theirs = (
        opened("Hopper-v5", warp_batch, **args),
        gymnasium.make("Hopper-v5", **args),
    )
    assert (description.parts, description.survival_bonus) == (("forward", "survive", "ctrl"), 1)
    theirs.reset(seed=0)
    theirs.action_space.seed(0)
    data, step, ended, touched = theirs.unwrapped.data, stepper(env), False, 0
    state = first_state(env) | {"qpos": np.float32(data.qpos), "qvel": np.float32(data.qvel)}
    while not ended:
        expected, earned, ended, *_ = theirs.step(action := theirs.action_space.sample())
        state, observation, reward, done = step(state, action)
        np.testing.assert_allclose([*observation, reward, done], [*expected, earned, ended], atol=1e-3)
        touched += data.ncon > 0
    assert touched > 10


@pytest.mark.slow
@pytest.mark.parametrize("warp_batch", [0, 1])
def test_rotations_contacts_and_changed_masses_follow_the_host(warp_batch):
    model = mujoco.MjModel.from_xml_string(TUMBLER)
    start = {
        "qvel": np.array([1, 0, 0, 1, 2, 9, 12, -8, 5]),
        "userdata": np.array([7]),
        "body_mass": model.body_mass * [1, 4, 0.5],
        "body_inertia": model.body_inertia * 2,
        "geom_friction": model.geom_friction * 0.3,
        "opt.gravity": np.array([0, 1, -5]),
    }
    fields = ("qpos", "qvel", "time", "userdata", "xpos", "xmat", "cinert", "body_mass", "geom_size")
    args = {"text": TUMBLER, "start": start, "fields": (*fields, "cfrc_ext")}
    state, _, seen = assert_follows_the_host(opened(warp_batch=warp_batch, **args)[0], args, steps=8)
    assert seen[-1, -7] > 1  # the floor holds the ball up
    model.body_mass, model.body_inertia = start["body_mass"], start["body_inertia"]
    mujoco.mj_setConst(model, mujoco.MjData(model))
    for name in ("body_subtreemass", "body_invweight0", "dof_invweight0"):
        np.testing.assert_allclose(state[name], getattr(model, name), rtol=1e-4)


def test_sensors_and_activations_follow_the_host_and_a_divergence_is_nan():
    args = {"option": '<option integrator="RK4"/>', "fields": ("qpos", "sensordata", "act")}
    state, step, _ = assert_follows_the_host(opened(**args)[0], args, steps=20)
    state, observation, reward, done = step(state | {"qvel": np.float32([1e12])}, np.float32([0]))
    assert np.isnan(reward) and done
    assert observation[0] == 0  # restarted, so that the rest of its batch is not held up


@pytest.mark.parametrize("name", catalog.STOCK_ROBOTS)
def test_a_stock_robots_code_compiles_and_its_spaces_are_gymnasiums(name, monkeypatch):
    from covey.control.jax_envs import mjx_physics

    monkeypatch.setattr(
        mjx_physics.mjx, "forward", lambda _, data: data
    )  # tracing the dynamics takes seconds
    monkeypatch.setattr(mjx_physics.Physics, "advance", lambda _, state, *__: (state, False))
    (env, description, files), theirs = opened(name), gymnasium.make(name)
    assert description.observations == observation_space(theirs.observation_space)
    assert description.actions == action_space(theirs.action_space)
    assert (env.max_episode_steps, files) == (theirs.spec.max_episode_steps, [])


def test_the_example_robot_compiles_and_draws_its_masses_for_each_episode():
    env, description, files = opened(f"{ROOT}/examples/cart.py:Cart", speed=2)
    assert (description.parts, env.max_episode_steps) == (("speed", "effort"), 300)
    assert [file.name for file in files] == ["cart.py", "cart.xml"]
    keys = jax.random.split(jax.random.key(0), 500)
    masses = jax.jit(jax.vmap(lambda key: env.reset(key)["body_mass"][1]), compiler_options=QUICK)(keys)
    assert kstest(masses, "uniform", (0.7, 0.6)).pvalue > 0.001


def test_draws_have_the_hosts_shapes_and_distributions():
    from covey.control.jax_envs.mjx_robot import JaxRandom

    def same_shapes(key):
        ours, host = JaxRandom(key), robot.Random([0])
        for args in [(0, 1), (0, 1, 3), (0, 1, (2, 3)), ([0, 1], 2), (0, [1, 2], (3, 2))]:
            assert ours.uniform(*args).shape == ours.normal(*args).shape == host.uniform(*args).shape

    jax.eval_shape(same_shapes, jax.random.key(0))
    ours = JaxRandom(jax.random.key(0))
    first, second = np.array([ours.normal(3, 2, 2000)[0] for _ in range(2)])
    assert kstest(first, "norm", (3, 2)).pvalue > 0.001
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


HOST = '.* Run the robot on the host: remove "mjx:"'


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"option": '<option integrator="implicit"/>'}, "not support this model .*IMPLICIT" + HOST),
        ({"option": '<option noslip_iterations="3"/>'}, "it has noslip" + HOST),
        ({"fields": ("qpos", "ncon")}, 'not support the field "ncon"' + HOST),
        ({"start": {"geom_contype": np.array([0])}}, 'a reset that sets "geom_contype"' + HOST),
        ({"numpy": True}, r"in a robot self.xp.\nat .*test_mjx.py, line \d+, in observe"),
        ({"start": {"qpos": np.zeros(5)}}, r"qpos from reset has shape \[5\]. It must be \[3, 1\]"),
        ({"name": f"{ROOT}/examples/hover.py:Hover"}, 'a Hover, and "mjx:" is for a covey.Robot'),
    ],
)
def test_a_robot_that_cannot_run_is_refused_with_the_way_out(args, message):
    with pytest.raises(UsageError, match=message):
        opened(**args)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("Hopper-v4", {}, 'Did you mean "Hopper-v5"'),
        ("Hopper-v5", {"healthy_rewrd": 1}, 'Did you mean "healthy_reward"'),
        ("Hopper-v5", {"healthy_z_range": 1}, "wrong kind"),
    ],
)
def test_a_mistaken_task_is_refused(name, args, message):
    with pytest.raises(UsageError, match=message):
        check(EnvironmentSettings(name=f"mjx:{name}", args=args))
