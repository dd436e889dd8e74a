"""Replaces each Python object in a recipe by a name, so that a recipe is plain text from then on."""

import inspect
import re
import sys
from collections.abc import Mapping, Sized
from functools import partial
from os import PathLike
from typing import Any

from covey import usercode
from covey.errors import UsageError
from covey.objects import held, importable
from covey.recipe.limits import MAX_ROWS
from covey.recipe.settings import Settings
from covey.reference import Reference

_LISTS = ("task.reward", "task.tools", "task.wrappers")
_PARTS = ("method.learner", "method.strategy")
_CODE = (
    *(f"{table}.name" for table in ("task", "task.wrappers", "method", *_PARTS)),
    "model.network",
    *_LISTS,
    *_PARTS,
)
_DATA = ("task.train", "task.test")
_TABLES = ("task", "model", "method", "task.wrappers", *_PARTS)
_IN_MAIN = re.compile(rf"(mjx:|){held.PREFIX}__main__:(\w+)")
_TEXT = (str, PathLike, int, float, type(None))  # validation judges these


def with_names(settings: Mapping[Any, Any], above: str = "") -> dict[Any, Any]:
    return {key: _named(f"{above}{key}".lower(), value) for key, value in settings.items()}


def _named(key: str, value: Any) -> Any:
    if key in _CODE and isinstance(value, str) and (match := _IN_MAIN.fullmatch(value)):
        if (thing := getattr(sys.modules["__main__"], match[2], None)) is None:
            raise UsageError(f"{key} is {value}, and this script or notebook defines no {match[2]}.")
        return match[1] + _name_of(key, thing)
    if isinstance(value, _TEXT):
        return value
    if key in _DATA:
        return held.hold_rows(_rows(key, value))
    if isinstance(value, Mapping):
        return with_names(value, f"{key}.") if key in _TABLES else value
    if isinstance(value, list | tuple):
        return (
            [x if isinstance(x, list | tuple) else _named(key, x) for x in value] if key in _LISTS else value
        )
    if hasattr(value, "tolist") and not (key in _CODE or key.startswith("task.args.")):
        return value.tolist()  # a NumPy array; an environment might not take a list in its place
    if key in ("task", "method"):
        return {"name": _named(f"{key}.name", value)}
    return _name_of(key, value) if key in _CODE else value


def _name_of(key: str, thing: Any) -> str:
    if isinstance(thing, Settings) or not callable(thing):
        kind = type(thing).__name__
        wanted = "its class, with the settings beside it"
        if not key.startswith("method."):
            wanted = "the class, or a function that makes one, since Covey makes its own copies"
        if key in ("task.reward", "task.tools"):
            wanted = "a function"
        raise UsageError(f"{key} is an instance of {kind}. Give {wanted}.")
    if (module := importable.module_of(thing)) is None or importable.changed_modules([module.__name__]):
        return held.hold(thing, _label(thing))
    if file := importable.users_file(module):
        usercode.adopt(str(file), module)
        return str(Reference(str(file), thing.__qualname__))
    return f"{held.PREFIX}{module.__name__}:{thing.__qualname__}"


def _label(thing: Any) -> str:
    if isinstance(thing, partial):
        return _label(thing.func)
    name = thing.__name__ if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing).__name__
    label = re.sub(r"\W", "", name)
    return f"{label}_" if label == held.ROWS else label


def _rows(key: str, data: Any) -> Any:
    """Return a data set as it is, and other rows as a list of dicts that later edits cannot change."""
    if isinstance(data, Sized) and len(data) > MAX_ROWS:
        raise UsageError(f"{key} is over the limit of {MAX_ROWS:,} rows. Give a sample of it.")
    if hasattr(data, "with_format") and hasattr(data, "__len__"):
        if isinstance(data, Mapping):
            raise UsageError(f'{key} has the splits {", ".join(data)}. Give one, as in data["train"].')
        if data.format["type"] != "custom":
            return data.with_format(None)
        data = list(data)  # a transform is a format too, and changes the rows
    if hasattr(data, "to_json") and hasattr(data, "columns"):  # a pandas frame, whose empty cells are NaN
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    if not isinstance(data, list | tuple):
        raise UsageError(
            f"{key} is of the type {type(data).__name__}. Give a file, a list of dicts, a datasets.Dataset "
            "or a pandas DataFrame."
        )
    for number, row in enumerate(data, 1):
        if not (isinstance(row, Mapping) and all(isinstance(column, str) for column in row)):
            raise UsageError(
                f"Row {number} of {key} is {row!r:.100}. Give each row as a dict, such as "
                '{"prompt": "2 + 2?", "answer": "4"}.'
            )
    try:
        return [_copied(row) for row in data]
    except RecursionError:
        raise UsageError(f"A row of {key} is nested too deeply, or holds itself. Flatten it.") from None


def _copied(value: Any) -> Any:
    """Return a cell as a file would give it, with lists for tuples and plain numbers for NumPy's."""
    if isinstance(value, Mapping):
        return {key: _copied(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(x) for x in value]
    return value.tolist() if hasattr(value, "tolist") else value
