"""From `task.name` to a `BatchedEnv`.

The trainer's process finds an `EnvSource`, and only the workers open it and so run the user's code.
"""

import copy
import dataclasses
import inspect
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec

from covey import catalog, usercode
from covey.control.envs import arguments, atari, draft, task_wrappers
from covey.control.envs.batched import BatchedEnv, Heartbeat, IsJaxEnv
from covey.control.envs.importing import SeededImport
from covey.control.envs.jax_env import JaxEnv
from covey.control.envs.model_files import model_files
from covey.errors import UsageError, nearest
from covey.recipe.settings import EnvironmentSettings, WrapperSettings
from covey.reference import Reference

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvSource:
    name: str
    args: dict[str, Any]
    limit: int | None
    # The whole registration is sent to the workers, since the program that called Covey may have made it.
    spec: EnvSpec | None = None
    robot: str | None = None  # a stock robot that stands in for the registered environment
    survival_bonus: float | None = None
    wrappers: tuple[WrapperSettings, ...] = ()

    @classmethod
    def of(cls, task: EnvironmentSettings) -> Self:
        """Return the source as the task names it, with the time limit taken out of the arguments."""
        args = copy.deepcopy(task.args)
        limit = args.pop("max_episode_steps", None)
        if limit is not None and not (type(limit) in (int, float) and limit >= 1 and limit % 1 == 0):
            raise UsageError(f"task.args.max_episode_steps = {limit!r} must be a whole number, 1 or more.")
        return cls(task.name, args, limit and int(limit), wrappers=task.wrappers or ())

    @property
    def stock(self) -> bool:
        """Whether this is an unmodified environment that is known to be a function of its seed and actions.

        An argument can break that guarantee: FrozenLake without a map draws one in its constructor.
        """
        if self.wrappers:
            return False
        if spec := self.spec:
            shipped = str(spec.entry_point).startswith("gymnasium.envs.") and not spec.additional_wrappers
            return bool(self.robot) or (shipped and not self.args and None not in spec.kwargs.values())
        return self.name.startswith(atari.PREFIX)

    def open(
        self, size: int, threads: int, heartbeat: Heartbeat, level: int = 0
    ) -> tuple[BatchedEnv, list[Path]]:
        """Return a batch of `size` environments on this `level` of draft physics, and the user's files."""
        from covey.control.envs.gym_batch import GymBatch

        if not self.stock:
            usercode.watch_reads()
        fresh, limit = self.imported()
        first, files = fresh(), usercode.imported_files()
        if isinstance(first, gymnasium.Env):
            xml = getattr(first.unwrapped, "fullpath", None)  # of Gymnasium's MuJoCo environments
            if level:
                first, fresh = draft.Drafted(first), partial(_drafted, fresh)
            return GymBatch(first, fresh, limit, heartbeat, self.stock), files + model_files(
                xml, files, self.args
            )

        if isinstance(first, JaxEnv):
            raise IsJaxEnv

        from covey.control.envs.robot import Robot, xml_path
        from covey.control.envs.robot_batch import RobotBatch

        if not isinstance(first, Robot):
            raise not_an_environment(first)
        if limit and limit != first.max_episode_steps:
            first.max_episode_steps = limit
        return RobotBatch(first, size, threads, heartbeat, level), files + model_files(
            xml_path(first), files, self.args
        )

    def imported(self) -> tuple[Callable[[], Any], int | None]:
        """Import the code. Return a function that makes a copy, and the time limit still to be applied."""
        loading = SeededImport()
        with loading.importing():
            make, limit = self._constructor()
            wrapped = task_wrappers.wrapping(self.wrappers)
        return partial(loading.make, lambda: wrapped(_with_own_arguments(make))), limit

    def _constructor(self) -> tuple[partial[Any], int | None]:
        """Return the environment's constructor, and the time limit that is still to be applied."""
        if reference := Reference.parse(self.name):
            own = reference.load()
            return partial(own, **arguments.with_limit(own, self.args, self.limit)), self.limit
        if self.name.startswith(atari.PREFIX):
            return partial(atari.make, self.name.removeprefix("gym:"), self.args), self.limit
        if self.robot:
            return partial(resolve_name(self.robot), **self.args), self.limit
        module, _, env_id = self.name.removeprefix("gym:").rpartition(":")
        if module:
            import_module(module)
        spec = self.spec or _registered(env_id)
        if isinstance(spec.entry_point, str):  # or Gymnasium would import it as it makes the first copy
            import_module(spec.entry_point.partition(":")[0])
        args: dict[str, Any] = {"disable_env_checker": True, "max_episode_steps": self.limit} | self.args
        return partial(gymnasium.make, spec, **args), None


def not_an_environment(made: object) -> UsageError:
    return UsageError(
        f"It makes a {type(made).__name__}. Subclass gymnasium.Env, covey.Robot or covey.JaxEnv."
    )


def _drafted(make: Callable[[], Any]) -> draft.Drafted:
    return draft.Drafted(make())


def _with_own_arguments(make: partial[Any]) -> Any:
    """Call `make` with copied arguments, since one environment may change a list that the next would see."""
    return make.func(*make.args, **copy.deepcopy(make.keywords))


def find(task: EnvironmentSettings, tuned: bool = True) -> EnvSource:
    """Without `tuned`, no stock robot stands in for one of Gymnasium's."""
    source = EnvSource.of(task)
    task_wrappers.check(source.wrappers)
    if reference := Reference.parse(task.name):
        reference.require(
            "task.name",
            "A path is relative to the recipe file or the command that holds it; if a run's file has moved, "
            "give its new place as task.name.",
        )
        return source
    if task.name.startswith(atari.PREFIX):
        env_id = task.name.removeprefix("gym:")
        atari.check(env_id, source.args)
        return dataclasses.replace(source, limit=source.limit or atari.limit(env_id, source.args))
    if task.name.count(":") > 1:
        return source
    spec = _registered(task.name.removeprefix("gym:"))
    if str(spec.entry_point).startswith("ale_py."):  # an older name, registered only if ale_py was imported
        raise _unknown(spec.id, [])
    if str(spec.entry_point).startswith("__main__:"):  # a worker's main module is not the caller's
        spec = copy.copy(spec)
        spec.entry_point = resolve_name(str(spec.entry_point))
    source = dataclasses.replace(source, spec=spec)
    return _tuned(source) if tuned else source


def _tuned(source: EnvSource) -> EnvSource:
    """Switch the source to a stock robot, if one reproduces the environment."""
    spec = source.spec
    assert spec is not None
    stock = catalog.STOCK_ROBOTS.get(spec.id)
    if not (stock and str(spec.entry_point).startswith("gymnasium.")) or spec.additional_wrappers:
        return source
    robot, args = resolve_name(stock), spec.kwargs | source.args
    known = {
        field.name: arguments.typed(field, args[field.name])
        for field in dataclasses.fields(robot)
        if field.name in args
    }
    _check_spelling(spec, others := sorted(args.keys() - known.keys()))
    if others := others + ["task.wrappers"] * bool(source.wrappers):
        log.warning(f"{spec.id} takes the slower general path: the tuned one lacks {', '.join(others)}.")
        return dataclasses.replace(source, survival_bonus=robot(**known).survival_bonus)
    return dataclasses.replace(source, robot=stock, args=known, limit=source.limit or spec.max_episode_steps)


def _check_spelling(spec: EnvSpec, keys: list[str]) -> None:
    """Refuse a misspelt argument now. Gymnasium would blame a base class, after a misleading warning."""
    if not keys:
        return
    callables = [gymnasium.make, *resolve_name(str(spec.entry_point)).__mro__[:2]]
    known = [name for taker in callables for name in inspect.signature(taker).parameters if name != "kwargs"]
    arguments.check_known(spec.id, keys, known)


def _registered(env_id: str) -> EnvSpec:
    # Gymnasium keeps its retired MuJoCo versions registered, with a function that only raises.
    working = [key for key, spec in gymnasium.registry.items() if not _retired(spec)]
    if env_id in working:
        return gymnasium.registry[env_id]
    raise _unknown(env_id, working)


def _unknown(env_id: str, working: list[str]) -> UsageError:
    newest = {_family(key): key for key in sorted(working, key=_version)}
    if game := atari.meant(env_id):
        hint = f'Did you mean "{game}"?'
    elif match := nearest(_family(env_id), newest):
        hint = f'Did you mean "{newest[match]}"?'
    else:
        hint = "If a module registers it, write gym:module:ID."
    return UsageError(f'Gymnasium has no environment "{env_id}" that runs. {hint}')


def _retired(spec: EnvSpec) -> bool:
    return getattr(spec.entry_point, "__name__", "").startswith("_raise_")


def _family(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def _version(env_id: str) -> int:
    return gymnasium.registry[env_id].version or 0
