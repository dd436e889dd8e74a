"""Checking `task.args` against what an environment takes, on the host or a device."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from covey.errors import UsageError, suggest
from covey.recipe.validation import spell


def check_known(environment: str, keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise UsageError(f"task.args.{key} is not an argument of {environment}. {suggest(key, known)}")


def typed(field: dataclasses.Field[Any], value: Any) -> Any:
    # Strings are validated strictly. Otherwise "no" would pass as a boolean, which Gymnasium would read as
    # true.
    try:
        kind: Any = field.type
        return TypeAdapter(kind).validate_python(value, strict=isinstance(value, str))
    except ValidationError:
        raise wrong_kind(field.name, value, field.default) from None


def wrong_kind(key: str, value: Any, default: Any) -> UsageError:
    return UsageError(
        f"task.args.{key} = {spell(value)} is of the wrong kind. Write it like its default, {spell(default)}."
    )


def with_limit(make: Callable[..., Any], args: dict[str, Any], limit: int | None) -> dict[str, Any]:
    """Return `args`, adding the time limit if `make` has a parameter of that name."""
    asks = limit and "max_episode_steps" in inspect.signature(make).parameters
    return args | {"max_episode_steps": limit} if asks else args
