"""A strategy of the user's own: loading it, and trying it on shapes alone before any work."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from covey import usercode
from covey.errors import UsageError
from covey.evolution.deferred import jax, jnp
from covey.evolution.strategy import Matrices, State, Strategy


def load(file: str, name: str) -> type[Strategy]:
    return checked(_imported(file, name))


def is_strategy(file: str, name: str) -> bool:
    """Whether `file.py:Name` is a method, where it could also be a task."""
    return _is_strategy(_imported(file, name))


def checked(cls: Any) -> type[Strategy]:
    """A subclass of `cls` whose `fitted` explains any mistake that tracing would meet later."""
    name = getattr(cls, "__name__", repr(cls)[:80])
    if not _is_strategy(cls):
        raise UsageError(
            f"{name} is not a method. Name a subclass of covey.Strategy: see docs/own-method.md."
        )
    if inspect.isabstract(cls):
        missing = " or ".join(sorted(cls.__abstractmethods__))
        raise UsageError(f"{name} does not define {missing}. A strategy must: see docs/own-method.md.")
    return _checked(cls)


def _is_strategy(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, Strategy)


def _imported(file: str, name: str) -> Any:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(
            f"There is no file {path} to take {name} from. Check the path; if a run's method has moved, "
            f"resume it with method.name=FOLDER/{path.name}:{name}."
        )
    with _blamed(f"Importing {path}"):
        return _imported_once(str(path), name, path.read_bytes())


@cache
def _imported_once(file: str, name: str, source: bytes) -> Any:
    """One command checks its recipe several times. `source` is here so that an edit is a new import."""
    return usercode.load(file, name)


@cache
def _checked(cls: type[Strategy]) -> type[Strategy]:
    def fitted(self: Strategy, size: int, matrices: Matrices | None = None) -> Strategy:
        with _blamed(f"{cls.__name__}.fitted"):
            strategy = cls.fitted(self, size, matrices)
        if not isinstance(strategy, Strategy):
            raise UsageError(f"{cls.__name__}.fitted must return a strategy, such as self.")
        _rehearse(strategy, size)
        return strategy

    with _blamed(f"Reading the settings of {cls.__name__}"):
        members = {"fitted": fitted, "__doc__": cls.__doc__, "__module__": cls.__module__}
        subclass: type[Strategy] = type(cls.__name__, (cls,), members)
        subclass.model_rebuild()
    return subclass


def _rehearse(strategy: Strategy, size: int) -> None:
    name = type(strategy).__name__

    def traced(method: str, *arguments: Any) -> Any:
        with _blamed(f"{name}.{method}", "JAX traces it, so use jax.numpy, and jnp.where in place of `if`."):
            return jax.eval_shape(lambda *given: getattr(strategy, method)(*given), *arguments)

    if strategy.population < 2:
        raise UsageError(f"{name} has a population of {strategy.population}. Use 2 or more.")
    mean, key, member_id, fitness = jax.eval_shape(
        lambda: (jnp.zeros(size), jnp.zeros(2, jnp.uint32), jnp.uint32(0), jnp.zeros(strategy.population))
    )
    state = traced("init", mean, key)
    if not isinstance(state, State) or _shapes(state.mean) != (size,):
        raise UsageError(f"{name}.init must return a state, as in super().init(mean, key)._replace(own=...).")
    if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(state)):
        raise UsageError(f"{name}.init keeps a key, which cannot be saved. Draw from self.key(state, i).")
    if (shape := _shapes(traced("member", state, member_id))) != (size,):
        raise UsageError(f"{name}.member returned the shape {shape}. It must be state.mean's, {(size,)}.")
    if (shape := _shapes(traced("spread", state))) != ():
        raise UsageError(f"{name}.spread returned the shape {shape}. It must be one number.")
    updated = traced("update", state, fitness)
    if not isinstance(updated, State) or _shapes(updated) != _shapes(state):
        raise UsageError(
            f"{name}.update returned the shapes {_shapes(updated)}, and was given {_shapes(state)}. "
            "Keep them, as in state._replace(mean=...), and give state.own its first value in init."
        )


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.shape, tree)


@contextmanager
def _blamed(what: str, if_traced: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        hint = f"\n{if_traced}" if if_traced and isinstance(error, jax.errors.JAXTypeError) else ""
        raise UsageError(f"{what} raised {usercode.describe(error)}{hint}") from None
