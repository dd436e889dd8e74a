"""Checks a user's strategy by tracing it on shapes alone, before any work."""

from __future__ import annotations

from functools import cache
from typing import Any

from covey.errors import UsageError
from covey.evolution.strategy import Matrices, State, Strategy
from covey.lazy import jax, jnp
from covey.recipe.user_method import blamed


@cache
def guarded(cls: type[Strategy]) -> type[Strategy]:
    """Return a subclass of `cls` whose `fitted` explains any mistake that tracing would meet later."""

    def fitted(self: Strategy, size: int, matrices: Matrices | None = None) -> Strategy:
        with blamed(f"{cls.__name__}.fitted"):
            strategy = cls.fitted(self, size, matrices)
        if not isinstance(strategy, Strategy):
            raise UsageError(f"{cls.__name__}.fitted must return a strategy, such as self.")
        _validate(strategy, size)
        return strategy

    return type(
        cls.__name__, (cls,), {"fitted": fitted, "__doc__": cls.__doc__, "__module__": cls.__module__}
    )


def _validate(strategy: Strategy, size: int) -> None:
    name = type(strategy).__name__

    def traced(method: str, *arguments: Any) -> Any:
        with blamed(f"{name}.{method}"):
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
    for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(updated), strict=True):
        if jnp.issubdtype(new.dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
            raise UsageError(
                f"{name}.update puts a fraction where init put {old.dtype}, so it would be cut off. "
                "Start that part of the state as a float, such as 0.0."
            )


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.shape, tree)
