"""An episode depends on its seed and actions alone, or the environment is refused."""

from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import covey
import fickle
from covey import RunError, UsageError
from covey.control import repeatability
from covey.control.envs import importing, randomness, registry
from covey.control.envs.gym_batch import GymBatch
from covey.control.envs.robot_batch import RobotBatch
from covey.control.envs.spaces import action_space
from covey.control.task import ControlTask
from covey.control.video.video import film
from covey.recipe import loading
from covey.recipe.settings import EnvironmentSettings
from covey.recipe.validation import validate
from runs import TOYS, assert_same_state, recipe, train

FICKLE = TOYS.with_name("fickle.py")
BOTH = np.arange(2, dtype=np.int32)


def batch_of(make):
    return GymBatch(make(), make, None, lambda _: None)


def opened(name="Walk", overrides=None, **args):
    tables = loading.override(loading.read(recipe(f"{FICKLE}:{name}", **args)), overrides or {})
    return closing(ControlTask(validate(tables), Path.cwd()))


def returns(batched, seeds, steps):
    ids = np.arange(len(seeds), dtype=np.int32)
    batched.reset(ids, np.array(seeds))
    for _ in range(steps):
        batched.step(ids, np.zeros((len(ids), 1), np.float32))
    return sum(batched.rewards().reward.reshape(steps, -1)).tolist()


@pytest.mark.parametrize("quirk", ["own", "nested", "class", "module", "all", "space", "seedless", "rare"])
@randomness.redirected()
def test_the_seed_decides_generators_that_the_environment_does_not_seed(quirk):
    def make():
        return fickle.Walk(quirk, length=160)

    used = batch_of(make)
    together = returns(used, [1, 2, 1], 160)
    assert together[0] == together[2] != together[1]
    assert returns(used, [2], 160) == returns(batch_of(make), [2], 160) == together[1:2]


def test_generators_differ_between_seeds_and_from_each_other():
    batched = batch_of(fickle.Walk)
    batched.reset(BOTH, np.array([1, 2]))
    envs = map(batched.environment, (0, 1))
    draws = [rng.random() for env in envs for rng in (env.rng, env.np_random, env.action_space.np_random)]
    assert len(set(draws)) == 6


@pytest.mark.parametrize("quirk", ["python", "numpy", "import"])
def test_a_score_with_global_draws_is_that_of_plain_gymnasium(quirk, monkeypatch):
    monkeypatch.setattr(fickle, "DRAWN_AT_IMPORT", np.random.RandomState(importing.IMPORT_SEED).uniform())
    with opened(quirk=quirk) as task:
        scores = task.evaluate_shard(task.first_model(None), range(4)).reward
    for seed, score in enumerate(scores):
        env = fickle.Walk(quirk)
        fickle.random.seed(seed)
        np.random.seed(seed)
        env.reset(seed=seed)
        assert score == pytest.approx(sum(env.step(np.zeros(1))[1] for _ in range(7)))


def test_the_video_shows_the_episode_that_was_scored_even_if_render_draws():
    with opened(quirk="all") as task:
        policy = task.first_model(None)
        (score,) = task.evaluate_shard(policy, range(1)).reward
    np.random.seed(1)
    tables = validate(loading.read(recipe(f"{FICKLE}:Walk", quirk="all")))
    assert film(tables, policy, Path.cwd(), Path("walk.gif"), 10) == f"7 steps, with a reward of {score:.6g}"
    assert np.random.uniform() == np.random.RandomState(1).uniform()


@pytest.mark.parametrize("quirk", ["", "rounding", "cache", "buffer", "edits"])
def test_an_honest_environment_passes(quirk):
    assert repeatability.check(batch_of(lambda: fickle.Walk(quirk)), 2, None).actions


@pytest.mark.parametrize(("unit", "offset"), [(1e-15, 0), (1, 1e8)])
def test_a_reward_that_does_not_repeat_is_found_in_any_unit(unit, offset):
    def make():
        return gymnasium.wrappers.TransformReward(
            fickle.Walk(), lambda x: unit * (x + fickle.entropy()) + offset
        )

    with pytest.raises(repeatability.Unrepeatable, match="its reward"):
        repeatability.check(batch_of(make), 2, None)


def test_a_large_feature_does_not_hide_one_that_does_not_repeat():
    def make():
        return gymnasium.wrappers.TransformObservation(
            fickle.Walk(), lambda x: [1e9 * x[0], fickle.entropy()], None
        )

    with pytest.raises(repeatability.Unrepeatable, match="observation"):
        repeatability.check(batch_of(make), 2, None)


def test_rounding_that_chaos_magnifies_passes():
    class Chaotic(fickle.Walk):
        def gust(self):
            return 50 * np.sin(self.x) + 1e-12 * fickle.entropy()

    batched = batch_of(lambda: Chaotic(length=30))
    assert abs(np.subtract(*returns(batched, [1, 1], 30))) > 1
    repeatability.check(batched, 2, None)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, spec in gymnasium.registry.items()
        if (
            name != "CartPole-v0"
            and str(spec.entry_point).startswith(
                ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
            )
        )
        or (str(spec.entry_point).startswith("gymnasium.envs.mujoco") and spec.version == 5)
    ],
)
def test_gymnasiums_own_environments_pass(name):
    with closing(batch_of(lambda: gymnasium.make(name, disable_env_checker=True))) as batched:
        assert repeatability.check(batched, 2, None).actions


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (fickle.centred, "running statistics"),
        (lambda: fickle.Walk("entropy"), "random numbers that the seed does not decide"),
        (lambda: fickle.Walk("history"), "keeps something from one episode to the next"),
        (lambda: fickle.Walk("constructor"), "Its constructor"),
        (lambda: fickle.Walk("global"), "Its copies share state"),
    ],
)
def test_the_check_names_the_cause(make, cause):
    with pytest.raises(repeatability.Unrepeatable, match=cause):
        repeatability.check(batch_of(make), 2, None)


@pytest.mark.parametrize(
    ("tables", "overrides"),
    [
        (recipe(f"{FICKLE}:Walk", quirk="constructor"), {"compute.chunk": 1}),
        (recipe(f"{FICKLE}:Pusher", quirk="constructor"), {}),
    ],
)
def test_a_refusal_comes_before_any_folder(tables, overrides):
    with pytest.raises(UsageError, match=r"not decided by its seed and actions.*Its constructor"):
        train(tables, "run", overrides)
    assert not Path("run").exists()


def with_a_drawn_goal(parent, at_import, draw):
    """The name of a task whose goal is drawn by its module and its constructor."""
    Path("drawn.py").write_text(
        f"import sys\nsys.path.append({str(FICKLE.parent)!r})\nimport fickle, numpy as np\n{at_import}\n"
        f"class Drawn(fickle.{parent}):\n"
        f"    def __init__(self):\n        super().__init__()\n        self.goal = {draw}\n"
    )
    return f"{Path('drawn.py').resolve()}:Drawn"


@pytest.mark.parametrize("parent", ["Walk", "Pusher"])
def test_a_constructor_may_draw_from_a_generator_that_its_module_has_seeded(parent):
    name = with_a_drawn_goal(parent, "np.random.seed(0)", "np.random.uniform()")
    batched, _ = registry.find(EnvironmentSettings(name=name)).open(2, 1, lambda _: None)
    repeatability.check(batched, 2, None)
    made = [batched.robot] if parent == "Pusher" else map(batched.environment, (0, 1))
    assert {each.goal for each in made} == {np.random.RandomState(0).uniform()}


def test_a_module_that_draws_from_entropy_is_refused_even_with_one_worker():
    name = with_a_drawn_goal("Walk", "GOAL = np.random.default_rng().uniform(0, 1e6)", "GOAL")
    with pytest.raises(UsageError, match=r"in another process\. Its module draws"):
        train(recipe(name), "run")
    assert not Path("run").exists()


def test_bipedal_walker_plays_each_episode_as_a_new_copy_would():
    pytest.importorskip("Box2D")
    batched, one = batch_of(lambda: gymnasium.make("BipedalWalker-v3")), BOTH[:1]
    actions = np.random.default_rng(0).uniform(-1, 1, (30, 1, 4)).astype(np.float32)
    for seed in range(6):
        env = gymnasium.make("BipedalWalker-v3")
        expected = [env.reset(seed=seed)[0], *(env.step(action[0])[0] for action in actions)]
        played = [batched.reset(one, np.array([seed])), *(batched.step(one, action) for action in actions)]
        np.testing.assert_equal([outcome.features[0] for outcome in played], expected)


def test_an_environment_can_declare_that_it_does_not_repeat():
    with opened(quirk="declared") as task:
        policy = task.first_model(None)
        assert task.evaluate(policy).reward != task.evaluate(policy).reward


def test_randomness_late_in_an_episode_is_refused_at_the_first_evaluation():
    with opened(quirk="late entropy", length=160) as task, pytest.raises(UsageError, match="at step 150"):
        task.evaluate(task.first_model(None))


def test_a_slow_change_stops_the_run_at_an_evaluation():
    with opened(quirk="curriculum") as task:
        policy = task.first_model(None)
        scores = []
        with pytest.raises(RunError, match="curriculum"):
            for _ in range(200):
                scores.append(task.evaluate(policy).reward)
    assert len(scores) > 2 and len(set(scores)) == 1


def test_an_environment_may_change_its_action_and_reuse_its_observation():
    actions, seen = np.ones((2, 1), np.float32), []
    for quirk in ("", "edits", "buffer"):
        batched = batch_of(lambda quirk=quirk: fickle.Walk(quirk))
        seen.append(
            [batched.reset(BOTH, BOTH).features, *(batched.step(BOTH, actions).features for _ in "ab")]
        )
    assert (actions == 1).all()
    np.testing.assert_equal(seen[1:], seen[:1] * 2)


def test_each_copy_has_its_own_arguments():
    task = EnvironmentSettings(name=f"{FICKLE}:Walk", args={"goals": [1.0, 2.0]})
    batched, _ = registry.find(task).open(2, 1, lambda _: None)
    batched.reset(BOTH, BOTH)
    assert [batched.environment(env_id).goal for env_id in (0, 1)] == [2.0, 2.0]
    assert task.args == {"goals": [1.0, 2.0]}


@pytest.mark.slow
@pytest.mark.parametrize("quirk", ["edits", "own", "numpy"])
def test_ppo_resumes_exactly(quirk, caplog):
    tables = recipe(f"{FICKLE}:Walk", quirk=quirk) | {"method": {"name": "ppo", "envs": 2, "rollout": 16}}
    whole = train(tables, "whole")
    train(tables, "parts", {"budget.steps": 2})
    assert_same_state(covey.resume("parts", {"budget.steps": 4, "compute.workers": 2}, progress=False), whole)
    assert "replayed" not in caplog.text


def robot(quirk=""):
    return RobotBatch(fickle.Pusher(quirk), 2, 1, lambda _: None)


@pytest.mark.parametrize("quirk", ["numpy", "rare", "remembers", "goal", "batch"])
def test_a_robot_that_draws_or_remembers_is_refused(quirk):
    with pytest.raises(repeatability.Unrepeatable, match="keep nothing about episodes on self"):
        repeatability.check(robot(quirk), 2, None)


@pytest.mark.parametrize("quirk", ["", "edits", "buffer"])
def test_an_honest_robot_passes_and_reads_its_previous_action_from_ctrl(quirk):
    batched, plain = robot(quirk), robot()
    repeatability.check(batched, 2, None)
    seen = []
    for each in (batched, plain):
        each.reset(BOTH, BOTH)
        seen.append([each.step(BOTH, np.full((2, 1), x, np.float32)).features for x in (1, 3, -1)])
    np.testing.assert_equal(*seen)
    np.testing.assert_equal(batched.rewards().parts[0], [-1, -1, -2, -2, -4, -4])


@pytest.mark.parametrize("space", [spaces.Box(0, 0, (2,)), spaces.Discrete(1), spaces.MultiDiscrete([1, 1])])
def test_actions_with_no_choice_are_refused(space):
    with pytest.raises(UsageError, match="holds only one action"):
        action_space(space)


def test_an_actuator_with_no_range_is_named():
    xml = Path(gymnasium.make("Hopper-v5").unwrapped.fullpath).read_text()
    Path("hopper.xml").write_text(
        xml.replace(
            'ctrllimited="true" ctrlrange="-1.0 1.0" gear="200.0" joint="leg', 'name="knee" joint="leg'
        ).replace('<motor ctrllimited="true" ctrlrange="-.4 .4"/>', "")
    )
    with pytest.raises(UsageError, match=r"no ctrlrange \(knee\)"):
        train(recipe("gym:Hopper-v5", xml_file=str(Path("hopper.xml").resolve())), "run")
