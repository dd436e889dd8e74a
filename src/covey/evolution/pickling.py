"""Pickles a user's function for the workers, and names the object that stands in the way."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

import cloudpickle

from covey.errors import UsageError, printable


def pickled(f: Any) -> bytes:
    # In a process that multiprocessing has spawned, the user's script has a name that no worker can import.
    if script := sys.modules.get("__mp_main__"):
        cloudpickle.register_pickle_by_value(script)
    try:
        data: bytes = cloudpickle.dumps(f)
    except Exception as error:  # an object's own __reduce__ may raise anything
        name, culprit = _culprit("f", f, {}) or ("f", f)
        raise UsageError(
            f"f cannot be sent to a worker, because {printable(name)}, of type {type(culprit).__name__}, "
            f"cannot be pickled ({error}). Create it inside f, or move it and f to a module that you import, "
            "so that each worker makes its own. Or use workers=1."
        ) from None
    return data


def _culprit(name: str, value: Any, seen: dict[int, Any]) -> tuple[str, Any] | None:
    """Return the innermost part that cannot be pickled, or None if `value` only leads back to `seen`."""
    seen[id(value)], is_innermost = value, True
    for inner, part in _parts(name, value):
        try:
            cloudpickle.dumps(part)
        except Exception:
            is_innermost = False
            if id(part) not in seen and (found := _culprit(inner, part, seen)):
                return found
    return (name, value) if is_innermost else None


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(value):
        yield from ((x, value.__globals__[x]) for x in _names(value.__code__) if x in value.__globals__)
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield variable, cell.cell_contents
        yield from ((x.name, x.default) for x in inspect.signature(value).parameters.values())
    elif inspect.ismethod(value):
        yield "self", value.__self__
    elif isinstance(value, partial):
        yield from ((name, value.func), (f"{name}.args", value.args), *value.keywords.items())
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r:.40}]", item) for key, item in items)
    else:
        yield from ((f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())
        yield type(value).__name__, type(value)


def _names(code: CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part))
    return [*code.co_names, *inner]
