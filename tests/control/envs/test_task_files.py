"""A task lists every file that it depends on, so that a change to any of them is noticed."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from covey import usercode
from covey.control.envs import registry
from covey.control.jax_envs.registry import open_environment
from covey.control.task import ControlTask
from covey.recipe import loading
from covey.recipe.settings import EnvironmentSettings
from covey.recipe.validation import validate
from runs import TOYS, recipe

LAZY = """
from pathlib import Path
import covey, gymnasium, numpy as np

def reward():
    import {bonus}
    return {bonus}.BONUS + float(Path("weight.txt").read_text())

class Spaces:
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

class Host(Spaces, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        Path("log.txt").write_text("an output")
        return np.zeros(1), {{}}

    def step(self, action):
        return action, reward(), True, False, {{}}

class Device(Spaces, covey.JaxEnv):
    def reset(self, key):
        return np.zeros(1, np.float32)

    def observe(self, state):
        return state

    def step(self, state, action):
        return action, reward(), False
"""
ROBOT = """
from pathlib import Path
import covey, mujoco

class Own(covey.Robot):
    {model}

    def reset(self, random):
        return {{}}

    def observe(self, data):
        return data.qpos

    def reward(self, before, after, action):
        return {{"far": after.qpos[:, 0]}}
"""


def lazy(bonus):
    Path("lazy.py").write_text(LAZY.format(bonus=bonus))
    Path(f"{bonus}.py").write_text("BONUS = 1.0")
    Path("weight.txt").write_text("2.0")
    return {"lazy.py", f"{bonus}.py", "weight.txt"}


def test_files_that_step_imports_or_reads_are_listed():
    expected = lazy("bonus")
    with open("lazy.py", "a") as file:
        file.write('gymnasium.register("Lazy-v0", Host)')
    with closing(ControlTask(validate(loading.read(recipe("gym:lazy:Lazy-v0"))), Path.cwd())) as task:
        assert {file.name for file in task.files} == expected


def test_so_are_those_of_a_jax_environment_each_time_that_it_is_opened():
    usercode.watch_reads()  # as in a script that has trained before, and now writes the task's files
    expected, task = lazy("device_bonus"), EnvironmentSettings(name=f"{Path('lazy.py').resolve()}:Device")
    for _ in range(2):
        assert {file.name for file in open_environment(task)[2]} == expected


@pytest.mark.parametrize(
    "model",
    [
        'xml = "assets/outer" + ".xml"',
        'model = mujoco.MjModel.from_xml_path(str(Path(__file__).parent / "assets" / "outer.xml"))',
    ],
)
def test_a_model_is_listed_with_the_files_that_it_includes(model):
    Path("assets").mkdir()
    for name in ("inner.xml", "unused.xml"):
        shutil.copy(TOYS.with_name("slider.xml"), f"assets/{name}")
    Path("assets/outer.xml").write_text('<mujoco><include file="inner.xml"/></mujoco>')
    Path("own.py").write_text(ROBOT.format(model=model))
    task = EnvironmentSettings(name=f"{Path('own.py').resolve()}:Own")
    _, files = registry.find(task).open(1, 1, lambda _: None)
    assert {file.name for file in files if file.parent == Path("assets").resolve()} == {
        "inner.xml",
        "outer.xml",
    }
