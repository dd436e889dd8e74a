"""Small recipes of the hybrids, and their trainers."""

from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from covey.control.task import ControlTask
from covey.recipe import loading
from covey.recipe.validation import validate
from runs import TOYS, recipe

TARGET = f"{TOYS.with_name('jax_toys.py')}:Target"
TD3 = {"name": "td3", "critic": [8], "batch": 8, "warmup": 10, "buffer": 70}
PPO = {"name": "ppo", "critic": [8], "envs": 2, "rollout": 8, "batch": 8, "epochs": 1}


def tables(task, method, steps=6, args=None, **settings):
    sharing = method in ("erl", "cem-rl")
    own = {"learner": TD3} if sharing else {"learner": PPO, "interval": 2, "episodes": 2, "patience": 0}
    return recipe(task, steps, **args or {}) | {
        "method": {"name": method, "population": 4} | own | settings,
        "model": {"hidden": [8]},
    }


def method_of(name, **settings):
    return validate(loading.read({"task.name": "gym:Hopper-v5", "method": {"name": name} | settings})).method


@contextmanager
def trainer_for(made):
    checked = validate(loading.read(made))
    task = ControlTask(checked, Path.cwd())
    try:
        yield resolve_name(checked.method.trainer)(checked, task, task.first_model(None))
    finally:
        task.close()
