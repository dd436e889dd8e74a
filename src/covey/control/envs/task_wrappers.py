"""Finding and applying the Gymnasium wrappers that `task.wrappers` names."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

import gymnasium
import numpy as np

from covey import usercode
from covey.errors import UsageError, nearest
from covey.recipe.settings import WrapperSettings
from covey.reference import Reference

_FORMS = 'Name one of gymnasium.wrappers, or write "module:Name" or "file.py:Name".'


def check(wrappers: Sequence[WrapperSettings]) -> None:
    """Refuse a wrapper that does not exist, as far as can be told without running the user's code."""
    for wrapper in wrappers:
        if reference := Reference.parse(wrapper.name):
            reference.require(
                "task.wrappers", "A path is relative to the recipe file or the command that holds it."
            )
        elif wrapper.name.isidentifier() or wrapper.name.startswith("gymnasium."):
            _found(wrapper.name)


def wrapping(wrappers: Sequence[WrapperSettings]) -> Callable[[Any], Any]:
    """Import the wrappers, and return a function that puts them around an environment."""
    return partial(_wrapped, [(wrapper, _found(wrapper.name)) for wrapper in wrappers])


def _found(name: str) -> Any:
    if reference := Reference.parse(name):
        return reference.load()
    try:
        found = resolve_name(f"gymnasium.wrappers:{name}" if name.isidentifier() else name)
    except (ImportError, AttributeError, ValueError) as error:
        match = nearest(name.replace(":", ".").rpartition(".")[2], gymnasium.wrappers.__all__)
        hint = f'Did you mean "{match}"?' if match else _FORMS
        if "," in name:
            hint = """Write several as a list, in quotes on a command line: 'task.wrappers=["One", "Two"]'."""
        raise UsageError(f'task.wrappers names "{name}", which cannot be found ({error}). {hint}') from None
    if not callable(found):
        raise UsageError(f'task.wrappers names "{name}", which is no class or function. {_FORMS}')
    return found


def _wrapped(wrappers: Sequence[tuple[WrapperSettings, Callable[..., Any]]], env: Any) -> Any:
    if wrappers and not isinstance(env, gymnasium.Env):
        raise UsageError(
            f"task.wrappers is for Gymnasium environments, and this is a {type(env).__name__}. Make the "
            "change in its own code, and leave task.wrappers out."
        )
    for settings, wrap in wrappers:
        try:
            env = wrap(env, **_arguments(wrap, settings.args))
        except Exception as error:
            raise UsageError(
                f'"{settings.name}" in task.wrappers raised {usercode.describe(error)}\n'
                'It is called with the environment and its arguments, as in {name = "Name", args = {n = 4}}.'
            ) from None
        if not isinstance(env, gymnasium.Env):
            raise UsageError(f'"{settings.name}" in task.wrappers returned {env!r}. Return the environment.')
    return env


def _arguments(wrap: Callable[..., Any], args: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium's own wrappers take a shape as a tuple and bounds as arrays, and TOML has only lists."""
    if not getattr(wrap, "__module__", "").startswith("gymnasium."):
        return copy.deepcopy(args)
    lists = {key: x for key, x in args.items() if isinstance(x, list)}
    return args | {key: tuple(x) if key == "shape" else np.array(x, np.float32) for key, x in lists.items()}
