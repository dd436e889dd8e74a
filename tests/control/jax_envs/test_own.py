"""The user's own `JaxEnv`."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import covey
from covey import UsageError
from covey.control.jax_envs.registry import check, open_environment
from covey.recipe.settings import EnvironmentSettings
from runs import ROOT, rows, train


@dataclass
class Flawed(covey.JaxEnv):
    flaw: str = ""

    observation_space = spaces.Dict(at=spaces.Box(-1, 1, (2,)), pair=spaces.Tuple([spaces.Discrete(3)] * 2))
    action_space = spaces.MultiDiscrete([2, 2, 2])

    def __post_init__(self):
        if self.flaw == "spaceless":
            self.action_space = None
        if self.flaw == "endless":
            self.max_episode_steps = math.inf

    def reset(self, key):
        return {"at": jnp.zeros(2), "count": "none" if self.flaw == "text" else 0, "key": key}

    def observe(self, state):
        at, count = state["at"], state["count"]
        flawed = {
            "flat": at,
            "long": {"at": jnp.zeros(3), "pair": (count, count)},
            "list": {"at": [at[0], at[1]], "pair": (count, count)},
            "fraction": {"at": at, "pair": (count, at[0])},
            "single": {"at": at, "pair": (count,)},
        }
        return flawed.get(self.flaw, {"at": at, "pair": (count, count)})

    def step(self, state, action):
        assert (action.shape, action.dtype) == ((3,), np.int32)
        x = state["at"][0]
        match self.flaw:
            case "branches":
                x = 1.0 if x > 0 else 0.0
            case "numpy":
                x = np.sin(x)
            case "math":
                x = math.sin(x)
            case "indexes":
                x = [1.0, 2.0][action[0]]
            case "masks":
                x = action[action > 0].sum()
            case "raises":
                raise KeyError("torque")
            case "remembers":
                self.last = x
            case "grows":
                state["speed"] = x
            case "retypes":
                state["count"] += 0.5
            case "reshapes":
                state["at"] = x
        flawed = {
            "gymnasium": (state, x, False, False, {}),
            "vector": (state, state["at"], False),
            "part": (state, {"near": state["at"]}, False),
            "empty": (state, {}, False),
            "unsure": (state, x, x),
            "several": (state, x, state["at"] > 0),
        }
        return flawed.get(self.flaw, (state, {"zeal": x, "effort": 1}, False))


def timed(max_episode_steps, **others):
    env = Flawed()
    env.survival_bonus = max_episode_steps + others["extra"]
    return env


def opened(name="Flawed", **args):
    return open_environment(EnvironmentSettings(name=f"{__file__}:{name}", args=args))


def test_a_sound_environment_is_described():
    _, description, files = opened()
    assert description.parts == ("zeal", "effort")
    assert (description.observations.features, description.actions.counts) == (8, (2, 2, 2))
    assert list(map(str, files)) == [__file__]


def test_a_function_that_asks_for_the_time_limit_is_given_it():
    env, description, _ = opened("timed", max_episode_steps=7, extra=2)
    assert (env.max_episode_steps, description.survival_bonus) == (7, 9)


LINE = r".*\nat .*test_own.py, line \d+, in step"


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("spaceless", "no action_space"),
        ("endless", "max_episode_steps is inf"),
        ("text", r"state\['count'\] is 'none'"),
        ("flat", r"observe gives float32\[2\].* Return a dict"),
        ("long", r"observe\['at'\] gives float32\[3\].* shape \[2\]"),
        ("list", "gives a list of 2.* Return an array"),
        ("fraction", r"observe\['pair'\]\[1\] gives float32\[\].* integers"),
        ("single", "a tuple of 1"),
        ("branches", "Python `if`.* Use `where`" + LINE),
        ("numpy", "Use jax.numpy" + LINE),
        ("math", "in place of math" + LINE),
        ("indexes", "cannot index a list" + LINE),
        ("masks", "boolean mask" + LINE),
        ("raises", "KeyError: 'torque'" + LINE),
        ("remembers", "keeps an array in self.last"),
        ("grows", "laid out as .*'speed'"),
        ("retypes", r"state\['count'\] is int32\[\] after reset, and float32\[\] after step"),
        ("reshapes", r"state\['at'\] is float32\[2\] after reset, and float32\[\] after step"),
        ("gymnasium", "returns 5 values. Return three"),
        ("vector", r"reward is float32\[2\]"),
        ("part", r'reward "near" is float32\[2\]'),
        ("empty", "reward is a dict with the keys"),
        ("unsure", r"done is float32\[\]. Return one boolean"),
        ("several", r"done is bool\[2\]"),
    ],
)
def test_a_flaw_is_named_before_training(flaw, message):
    with pytest.raises(UsageError, match=message):
        opened(flaw=flaw)


@pytest.mark.parametrize(("args", "message"), [({"flow": ""}, 'mean "flaw"'), ({"flaw": 3}, "wrong kind")])
def test_a_mistaken_argument_is_named(args, message):
    with pytest.raises(UsageError, match=message):
        opened(**args)


def test_checking_runs_none_of_the_users_code(tmp_path):
    task = EnvironmentSettings(name=f"mjx:{tmp_path}/mine.py:Mine")
    with pytest.raises(UsageError, match="no such file"):
        check(task)
    (tmp_path / "mine.py").write_text("1 / 0")
    check(task)
    with pytest.raises(UsageError, match=r"ZeroDivisionError.*\nat .*mine.py, line 1"):
        open_environment(task)


@pytest.mark.slow
def test_the_example_learns_and_logs_its_parts():
    task = {"name": f"{ROOT}/examples/hover.py:Hover"}
    first, *_, last = rows(train({"task": task, "budget": {"steps": 40}, "compute": {"workers": 1}}, "run"))
    assert first["eval/reward"] < 30
    assert last["eval/reward"] > 60
    assert last["eval/parts/near"] + last["eval/parts/fuel"] == pytest.approx(last["eval/reward"], rel=1e-5)
