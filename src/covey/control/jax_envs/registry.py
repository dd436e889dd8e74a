"""From `task.name` to a `JaxEnv`. Unlike a host environment, it is made in the trainer's own process."""

import copy
import dataclasses
import inspect
import io
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from covey import catalog, usercode
from covey.control.envs import arguments, registry
from covey.control.envs.batched import EnvInfo
from covey.control.envs.importing import SeededImport, keeping_globals
from covey.control.envs.jax_env import JaxEnv
from covey.control.envs.model_files import model_files
from covey.control.jax_envs.classic import CLASSIC
from covey.control.jax_envs.repeatability import check_repeats
from covey.control.jax_envs.validation import explain, validate_env
from covey.errors import UsageError, suggest
from covey.recipe.settings import EnvironmentSettings
from covey.reference import Reference


def check(task: EnvironmentSettings) -> None:
    """Refuse a task that does not exist, as far as can be told without running the user's code."""
    _find(task)


@keeping_globals()
def open_environment(task: EnvironmentSettings, warp_batch: int = 0) -> tuple[JaxEnv, EnvInfo, list[Path]]:
    """Return a validated environment, its description, and the user's files that it comes from.

    With a `warp_batch`, MJX steps on MuJoCo Warp, which needs to know the most episodes in a batch.
    """
    source = _find(task)
    reference = Reference.parse(source.name)
    try:
        with usercode.working_for(reference.file) if reference else nullcontext():
            env, xml = _limited(task, source, warp_batch)
            description = validate_env(env)
        if reference and not task.name.startswith("mjx:"):
            check_repeats(env, _limited(task, source, warp_batch)[0])
    except Exception as error:
        raise UsageError(f"Could not make {task.name}. {explain(error)}") from error
    files = usercode.imported_with(reference.file) if reference else []
    return env, description, files + model_files(xml, files, source.args)


def _limited(
    task: EnvironmentSettings, source: registry.EnvSource, warp_batch: int
) -> tuple[JaxEnv, str | None]:
    env, xml = _make(task, source, warp_batch)
    if source.limit:
        env.max_episode_steps = source.limit
    return env, xml


def _make(
    task: EnvironmentSettings, source: registry.EnvSource, warp_batch: int
) -> tuple[JaxEnv, str | None]:
    """Return the environment, and its XML file if it has one."""
    kind, _, key = task.name.partition(":")

    def own(reference: Reference) -> Any:
        with (loading := SeededImport()).importing():
            make = reference.load()
        args = _checked(reference.name, make, copy.deepcopy(source.args))
        return loading.make(partial(make, **arguments.with_limit(make, args, source.limit)))

    if reference := Reference.parse(source.name):
        made = own(reference)
    elif kind == "playground":
        with redirect_stdout(sys.stderr):  # Playground prints its downloads to stdout, which is for results
            return _quietly("playground:Playground")(key, source.args, task.randomize, warp_batch), None
    else:
        made = _stock(kind, key)(**source.args)
    if kind == "mjx":
        env, xml = _quietly("mjx_robot:load")(
            made, partial(own, reference) if reference else None, warp_batch
        )
        return env, xml
    if not isinstance(made, JaxEnv):
        raise UsageError(f"It makes a {type(made).__name__}. Subclass covey.JaxEnv.")
    return made, None


def _quietly(name: str) -> Any:
    """Import a name silently. MJX prints a complaint if Warp, which is optional, is missing."""
    with redirect_stdout(io.StringIO()):
        return resolve_name(f"{__package__}.{name}")


def _find(task: EnvironmentSettings) -> registry.EnvSource:
    kind, _, key = task.name.partition(":")
    if reference := Reference.parse_task(task.name):
        return registry.find(task.model_copy(update={"name": task.name.removeprefix(reference.prefix)}))
    if ".py" in key:
        raise UsageError(
            f'task.name = "{task.name}" is not a task. Write "file.py:Name" for your own covey.JaxEnv, '
            'and "mjx:file.py:Name" for your own covey.Robot.'
        )
    source = registry.EnvSource.of(task)
    if kind == "playground":
        catalog.require(f"{task.name} needs", "playground", "mujoco_playground")
        _quietly("playground:configured")(key, source.args)
        return source
    return dataclasses.replace(source, args=_checked(task.name, _stock(kind, key), source.args, every=True))


def _stock(kind: str, key: str) -> Any:
    known = list(CLASSIC if kind == "jax" else catalog.STOCK_ROBOTS)
    if key in known:
        return CLASSIC[key] if kind == "jax" else resolve_name(catalog.STOCK_ROBOTS[key])
    if key in CLASSIC or key in catalog.STOCK_ROBOTS:
        hint = f'Did you mean "{"jax" if key in CLASSIC else "mjx"}:{key}"?'
    else:
        hint = suggest(key, known)
    raise UsageError(f'There is no {kind}: environment "{key}". {hint}')


def _checked(
    name: str, make: Callable[..., Any], args: dict[str, Any], every: bool = False
) -> dict[str, Any]:
    """Check and return the `args` for `make`. Only plain types are checked, unless `every` is set."""
    parameters = inspect.signature(make).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments.check_known(name, args, dict.fromkeys([*parameters, "max_episode_steps"]))
    fields = dataclasses.fields(make) if dataclasses.is_dataclass(make) else ()
    return args | {
        field.name: arguments.typed(field, args[field.name])
        for field in fields
        if field.name in args and (every or field.type is type(field.default) in (bool, int, float, str))
    }
