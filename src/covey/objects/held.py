"""The objects that no file or package defines, which this process holds under names such as
`python:Boat@1a2b3c4d`.

A run folder records only the name. The objects are pickled only on their way to a worker.
"""

import pickle
import re
from collections.abc import Iterator, Mapping, Set
from importlib import import_module
from typing import Any, NamedTuple

from covey.errors import UsageError
from covey.objects import fingerprint, importable
from covey.objects.pickling import pickled

PREFIX = "python:"
ROWS = "rows"
_NAME = re.compile(rf"{PREFIX}(\w+)@[0-9a-f]{{{fingerprint.DIGITS}}}")

Packed = dict[str, bytes]  # by name


class _Held(NamedTuple):
    value: Any
    modules: Set[str] = frozenset()  # those that could be imported, but that this process has changed


_HELD: dict[str, _Held] = {}
_RECEIVED: Packed = {}


def label_of(name: str) -> str | None:
    """Return what a held object was called, or None if `name` is not that of a held object."""
    return match[1] if (match := _NAME.fullmatch(name)) else None


def hold(thing: Any, label: str) -> str:
    """Keep a class or a function for as long as this process lasts, and return its name."""
    held = _Held(thing, importable.changed_modules(fingerprint.modules_used(thing)))
    _HELD[name := f"{PREFIX}{label}@{_digest(held)}"] = held
    return name


def hold_rows(rows: Any) -> str:
    _HELD[name := f"{PREFIX}{ROWS}@{fingerprint.of_rows(rows)}"] = _Held(rows)
    return name


def is_held(name: str) -> bool:
    return name in _HELD or name in _RECEIVED


def get(name: str) -> Any:
    """Return the object of a name, which may also be `python:module:Name`."""
    if name in _RECEIVED and name not in _HELD:
        try:
            _HELD[name] = _Held(pickle.loads(_RECEIVED[name]))
        except Exception as error:
            raise UsageError(
                f"{label_of(name)} cannot be rebuilt in a worker: {error}. Every module that it uses must be "
                "one that the worker can import."
            ) from None
    if name in _HELD:
        return _HELD[name].value
    module, _, attribute = name.removeprefix(PREFIX).rpartition(":")
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"{name} cannot be imported here: {error}. Install it, or name another.") from None


def require(key: str, name: str) -> None:
    """Refuse the name of an object that another process held. `key` is the setting that has the name."""
    if not (label := label_of(name)) or is_held(name):
        return
    what = "function" if label == "lambda" else label
    file = "rows.jsonl" if label == ROWS else f"file.py:{what}"
    raise UsageError(
        f"{key} was given from Python as {label}, which a run folder does not keep. Pass it again, "
        f'as in covey.evaluate(run, {{"{key}": {what}}}) or covey.resume, or save it in a file and add '
        f"{key}={file} to the command."
    )


def digests(settings: object) -> dict[str, str]:
    """Return, by name, the present digest of each held class or function that a recipe's settings name.

    That differs from the one in the name if a value that the object uses has changed since it was given.
    """
    names = (name for name in _names(settings) if name in _HELD and name not in _RECEIVED)
    return {name: _digest(_HELD[name]) for name in names if label_of(name) != ROWS}


def packed(settings: object) -> Packed:
    """Pickle the objects that a recipe's settings name, for `receive` in another process."""
    return {
        name: _RECEIVED.get(name) or pickled(get(name), str(label_of(name))) for name in {*_names(settings)}
    }


def receive(objects: Packed) -> None:
    _RECEIVED.update(objects)


def _digest(held: _Held) -> str:
    return fingerprint.of_code(held.value, held.modules)


def _names(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _names(inner)
    elif isinstance(value, str) and is_held(name := value.removeprefix("mjx:")):
        yield name
