"""From `task.name` to a `JaxEnv`. Unlike a host environment, it is made in the trainer's own process."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from covey import catalog, usercode
from covey.control import sources
from covey.control.device.classic import CLASSIC
from covey.control.device.environment import JaxEnv
from covey.control.device.probe import explain, probe
from covey.control.slots import Description
from covey.errors import UsageError, suggest
from covey.recipe.settings import EnvironmentSettings


def check(task: EnvironmentSettings) -> None:
    """Refuse a task that does not exist, as far as that shows without running the user's code."""
    _find(task)


def open_environment(task: EnvironmentSettings) -> tuple[JaxEnv, Description, list[Path]]:
    """The environment, known to compile, and the user's files that it comes from."""
    source = _find(task)
    # This process may be the user's own script, whose other modules are no part of the task.
    earlier = set(usercode.imported_files())
    try:
        env, files = _make(task.name, source)
        if source.limit:
            env.max_episode_steps = source.limit
        description = probe(env)
    except Exception as error:
        raise UsageError(f"Could not make {task.name}. {explain(error)}") from error
    if parts := catalog.split_file_name(source.name):
        files = usercode.own([parts[0], *files, *map(str, set(usercode.imported_files()) - earlier)])
        return env, description, files
    return env, description, []


def _make(name: str, source: sources.Source) -> tuple[JaxEnv, list[str | None]]:
    """The environment, and its XML file if it has one."""
    kind, _, key = name.partition(":")
    if parts := catalog.split_file_name(source.name):
        make = usercode.load(*parts)
        args = _arguments(parts[1], make, source.args)
        if source.limit and "max_episode_steps" in inspect.signature(make).parameters:
            args["max_episode_steps"] = source.limit
        made = make(**args)
    elif kind == "playground":
        return resolve_name("covey.control.device.playground:load")(key, source.args), []
    else:
        made = _stock(kind, key)(**source.args)
    if kind == "mjx":
        return resolve_name("covey.control.device.mjx:load")(made)  # type: ignore[no-any-return]
    if not isinstance(made, JaxEnv):
        raise UsageError(f"It makes a {type(made).__name__}. Subclass covey.JaxEnv.")
    return made, []


def _find(task: EnvironmentSettings) -> sources.Source:
    kind, _, key = task.name.partition(":")
    if catalog.split_file_name(own := task.name.removeprefix("mjx:")):
        return sources.find(task.model_copy(update={"name": own}))
    if ".py" in key:
        raise UsageError(
            f'task.name = "{task.name}" is not a task. Write "file.py:Name" for your own covey.JaxEnv, '
            'and "mjx:file.py:Name" for your own covey.Robot.'
        )
    # Given a module's form, `find` looks at nothing but the time limit.
    source = sources.find(task.model_copy(update={"name": f"gym:{task.name}"}))
    if kind == "playground":
        _known(kind, key, resolve_name("covey.control.device.playground:names")())
        return source
    return dataclasses.replace(source, args=_arguments(task.name, _stock(kind, key), source.args, every=True))


def _stock(kind: str, key: str) -> Any:
    _known(kind, key, CLASSIC if kind == "jax" else catalog.STOCK_ROBOTS)
    return CLASSIC[key] if kind == "jax" else resolve_name(catalog.STOCK_ROBOTS[key])


def _known(kind: str, key: str, known: Iterable[str]) -> None:
    if key in known:
        return
    if key in CLASSIC or key in catalog.STOCK_ROBOTS:
        hint = f'Did you mean "{"jax" if key in CLASSIC else "mjx"}:{key}"?'
    else:
        hint = suggest(key, known)
    raise UsageError(f'There is no {kind}: environment "{key}". {hint}')


def _arguments(
    name: str, make: Callable[..., Any], args: dict[str, Any], every: bool = False
) -> dict[str, Any]:
    """`args`, if `make` takes them. Unless `every`, a type is checked only where it is a plain one."""
    parameters = inspect.signature(make).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in args:
            if key not in parameters:
                hint = suggest(key, dict.fromkeys([*parameters, "max_episode_steps"]))
                raise UsageError(f"task.args.{key} is not an argument of {name}. {hint}")
    fields = dataclasses.fields(make) if dataclasses.is_dataclass(make) else ()
    return args | {
        field.name: sources._typed(field, args[field.name])
        for field in fields
        if field.name in args and (every or field.type is type(field.default) in (bool, int, float, str))
    }
