"""A method of the user's own: importing it, and putting what it raises down to it."""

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
    """Whether `file.py:Name` is a method, where it could also be a task."""
    return _is_method(_imported(reference))


def checked(cls: Any) -> Any:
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
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        # By name, since this module may not import JAX.
        traced = any(kind.__name__ == "JAXTypeError" for kind in type(error).__mro__)
        hint = "\nJAX traces it, so use jax.numpy, and jnp.where in place of `if`." * traced
        raise UsageError(f"{what} raised {usercode.describe(error)}{hint}") from None


def _is_method(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, MethodSettings)


def _imported(reference: Reference) -> Any:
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
    """One command checks its recipe several times. `source` is here so that an edit is a new import."""
    return reference.load()
