"""Imports and checks a method that the user wrote, and reports its exceptions as the user's mistakes."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from covey import usercode
from covey.errors import UsageError
from covey.recipe.settings import MethodSettings
from covey.reference import Reference


def load(reference: Reference) -> Any:
    return checked(_imported(reference))


def is_method(reference: Reference) -> bool:
    """Return whether `file.py:Name` is a method rather than a task."""
    return _is_method(_imported(reference))


def checked(cls: Any) -> Any:
    """Refuse a class that is not a complete method, and return the class to use in its place."""
    name = getattr(cls, "__name__", repr(cls)[:80])
    if not _is_method(cls):
        raise UsageError(
            f"{name} is not a method. Name a subclass of covey.Strategy or covey.Learner: "
            "see docs/own-method.md."
        )
    if inspect.isabstract(cls):
        missing = " or ".join(sorted(cls.__abstractmethods__))
        raise UsageError(f"{name} does not define {missing}. It must: see docs/own-method.md.")
    with blamed(f"Reading the settings of {name}"):
        guarded = cls.guarded()
        guarded.model_rebuild()
    return guarded


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Turn an exception from the user's method into a UsageError that says "`what` raised ..."."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        # The class is matched by name, because this module must not import JAX.
        traced = any(kind.__name__ == "JAXTypeError" for kind in type(error).__mro__)
        hint = "\nJAX traces it, so use jax.numpy, and jnp.where in place of `if`." if traced else ""
        raise UsageError(f"{what} raised {usercode.describe(error)}{hint}") from None


def _is_method(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, MethodSettings)


def _imported(reference: Reference) -> Any:
    if reference.is_object:
        reference.require("method.name")
        return reference.load()
    path, name = Path(reference.file).expanduser().resolve(), reference.name
    if not path.is_file():
        raise UsageError(
            f"There is no file {path} to take {name} from. Check the path; if a run's method has moved, "
            f"resume it with method.name=FOLDER/{path.name}:{name}, or in a hybrid with method.learner.name."
        )
    with blamed(f"Importing {path}"):
        return _imported_once(reference.at(str(path)), path.read_bytes())


@cache
def _imported_once(reference: Reference, source: bytes) -> Any:
    """Cache the import, since one command validates its recipe several times.

    `source` is part of the cache key, so that an edited file is imported again.
    """
    return reference.load()
