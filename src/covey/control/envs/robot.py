"""`covey.Robot`: a MuJoCo task written over whole batches of episodes."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from numpy.typing import ArrayLike, NDArray

from covey import seeds as run_seeds
from covey.errors import UsageError


class Random:
    """Batched random draws, in which row i comes from episode i's own seed.

    An episode therefore starts the same way in any batch, and as Gymnasium would start it from that seed.
    """

    def __init__(self, seeds: ArrayLike) -> None:
        # The members of a step share their seeds, and making a generator costs more than a physics step.
        distinct, self._rows = np.unique(seeds, return_inverse=True)
        self._generators = [np.random.default_rng(seed) for seed in distinct.tolist()]
        self._seeds = np.asarray(seeds)

    @property
    def progress(self) -> NDArray[np.float64]:
        """[n]: how far the curriculum had got when each episode began, from 0 to 1. It is 1 in evaluation."""
        return np.asarray(run_seeds.progress_of(self._seeds))

    def uniform(self, low: Any, high: Any, size: int | tuple[int, ...] | None = None) -> NDArray[Any]:
        """Return [n, *size] uniform draws between `low` and `high`."""
        return np.array([generator.uniform(low, high, size) for generator in self._generators])[self._rows]

    def normal(self, mean: Any, std: Any, size: int | tuple[int, ...] | None = None) -> NDArray[Any]:
        """Return [n, *size] normal draws."""
        return np.array([generator.normal(mean, std, size) for generator in self._generators])[self._rows]


class Robot(ABC):
    """The base class of a MuJoCo task: an XML file, and functions that each take n episodes at once.

    `data`, `before` and `after` hold the MuJoCo arrays named in `fields`, and the state that `first_state`
    names, with a leading axis of n, so `data.qpos` is [n, nq]. Treat each row on its own, and keep nothing
    about episodes on `self`: episodes leave the batch as they end, and `reward` is given many steps at once.

    Actions are the actuators' controls, within their `ctrlrange`, unless the robot defines `control`.
    `task.args` goes to the constructor.

    >>> import covey
    >>> class Slider(covey.Robot):
    ...     xml = "slider.xml"
    ...     def reset(self, random):
    ...         return {"qpos": random.uniform(-1, 1, self.model.nq)}
    ...     def observe(self, data):
    ...         return self.xp.concatenate([data.qpos, data.qvel], axis=1)
    ...     def reward(self, before, after, action):
    ...         return {"near": -abs(after.qpos[:, 0])}
    >>> Slider().fields
    ('qpos', 'qvel')
    """

    xml: str | None = None
    """The model's file, relative to the file of the class that names it. You can override `model` instead."""
    fields: Sequence[str] = ("qpos", "qvel")
    """The MjData or MjModel arrays that the functions read."""
    frame_skip: int = 1
    """The number of physics steps for each action."""
    max_episode_steps: int = 1000
    survival_bonus: float = 0.0
    """The reward for each step of survival, which ES subtracts so that it does not learn to stand still."""
    action_size: int | None = None
    """The number of actions that `control` takes, each from -1 to 1. The default is one for each actuator."""
    curriculum_samples: int | None = None
    """The number of training samples over which `random.progress` rises from 0 to 1."""
    xp: Any = np
    """The array library of the batches: NumPy on the host, and `jax.numpy` on MJX."""

    @cached_property
    def model(self) -> Any:
        """The compiled `mujoco.MjModel`, for sizes, ids and default values."""
        if self.xml is None:
            raise UsageError('The robot names no model. Give its class an attribute, xml = "robot.xml".')
        return mujoco.MjModel.from_xml_path(xml_path(self))

    @cached_property
    def dt(self) -> float:
        """The number of seconds between two actions."""
        return float(self.model.opt.timestep * self.frame_skip)

    @abstractmethod
    def reset(self, random: Random) -> Mapping[str, Any]:
        """Return start values of shape [n, ...] by field, such as `qpos`, `qvel` or `body_mass`.

        Model fields such as `geom_friction` may be set too. A field that is left out keeps the model's
        default.
        """

    @abstractmethod
    def observe(self, data: Any) -> Any:
        """Return the observations, of shape [n, features]."""

    @abstractmethod
    def reward(self, before: Any, after: Any, action: Any) -> Mapping[str, Any]:
        """Return the reward's named parts, each of shape [n]. Covey sums the parts, and logs each one."""

    def done(self, data: Any) -> Any:
        """Return [n] booleans that say which episodes have ended. Covey applies the time limit."""
        return False

    def first_state(self, data: Any, random: Random) -> Mapping[str, Any]:
        """Return the state of episodes that have just been reset: named arrays of shape [n, ...].

        From then on `data`, `before` and `after` hold these too.
        """
        return {}

    def next_state(self, data: Any, action: Any, random: Random) -> Mapping[str, Any]:
        """Return the state that changes after an action's physics. The rest keeps its values.

        It may also set MuJoCo's own state, such as `qvel` or `xfrc_applied` for a push. `observe`, `done` and
        the reward's `after` see the result.
        """
        return {}

    def control(self, data: Any, action: Any) -> Any:
        """Return the actuators' controls, [n, nu]. They are computed again before each physics step."""
        return action

    def observe_critic(self, data: Any) -> Any:
        """Return more features, [n, features], that RL's critics see and the policy does not."""
        return None

    def figures(self, before: Any, after: Any, action: Any) -> Mapping[str, Any]:
        """Return named numbers, each of shape [n], that evaluation logs beside the reward."""
        return {}


def defines(robot: Robot, function: str) -> bool:
    """Return whether the robot has its own version of one of the optional functions."""
    own = getattr(robot, function)
    return callable(own) and getattr(own, "__func__", None) is not getattr(Robot, function)


def xml_path(robot: Robot) -> str | None:
    if robot.xml is None:
        return None
    owner = next(cls for cls in type(robot).__mro__ if "xml" in vars(cls))
    name = (type(robot) if owner is Robot else owner).__module__
    with suppress(ImportError):  # a class whose module was changed reaches a worker without that module
        import_module(name)
    module = sys.modules.get(name)
    # A notebook has no file, and a script's is not known to a worker.
    file = None if module is sys.modules["__main__"] else getattr(module, "__file__", None)
    return str((Path(file).parent if file else Path.cwd()) / robot.xml)
