"""Pickles a user's function or class for the workers, and names the object that stands in the way."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from covey.errors import UsageError, printable
from covey.objects import fingerprint, importable

_CLASS_MACHINERY = ("__dict__", "__weakref__", "_abc_impl")  # these fail alone, but not within their class
_LOCK = threading.Lock()  # all threads share cloudpickle's list of modules to pickle by value


def pickled(thing: Any, name: str) -> bytes:
    """`name` is what the user calls `thing`."""
    import cloudpickle

    # In a process that multiprocessing has spawned, the user's script has a name that no worker can import.
    by_value = {
        *importable.changed_modules(fingerprint.modules_used(thing)),
        *{"__mp_main__"} & sys.modules.keys(),
    }
    with _LOCK, ExitStack() as stack:
        for module in {sys.modules[x] for x in by_value}:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(thing))
        except Exception as error:  # an object's own __reduce__ may raise anything
            part, culprit = _culprit(name, thing, {}) or (name, thing)
            raise UsageError(
                f"{name} cannot be sent to a worker, because {printable(part)}, of type "
                f"{type(culprit).__name__}, cannot be pickled ({error}). Create it inside {name}, or move "
                "both to a module that you import, so that each worker makes its own."
            ) from None


def _culprit(name: str, value: Any, seen: dict[int, Any]) -> tuple[str, Any] | None:
    """Return the innermost part that cannot be pickled, or None if `value` only leads back to `seen`."""
    import cloudpickle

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
        used = (x.argval for x in fingerprint.instructions(value.__code__) if x.opname == "LOAD_GLOBAL")
        yield from ((x, value.__globals__[x]) for x in used if x in value.__globals__)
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
        yield from (
            (f"{name}.{key}", item)
            for key, item in getattr(value, "__dict__", {}).items()
            if key not in _CLASS_MACHINERY
        )
        yield type(value).__name__, type(value)
