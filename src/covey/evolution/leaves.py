"""Converts a pytree to the named arrays of a checkpoint, and back."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from covey.errors import UsageError
from covey.run.protocols import Arrays

T = TypeVar("T")


def named(tree: Any, prefix: str) -> Arrays:
    leaves = _by_name(tree, prefix).items()
    return {name: np.asarray(jax.random.key_data(x) if _is_key(x) else x, order="C") for name, x in leaves}


def rebuilt(like: T, arrays: Arrays, prefix: str) -> T:
    leaves = [_saved(name, x, arrays) for name, x in _by_name(like, prefix).items()]
    tree: T = jax.tree.unflatten(jax.tree.structure(like), leaves)
    return tree


def _by_name(tree: Any, prefix: str) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}": x for path, x in leaves}


def _saved(name: str, like: Any, arrays: Arrays) -> Any:
    leaf: Any = arrays.get(name)
    if leaf is not None and _is_key(like):
        leaf = jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like))
    if leaf is None or leaf.shape != like.shape:
        raise UsageError(
            f"The checkpoint has no {name} of shape {list(like.shape)}, so the state of your method, network "
            "or environment has changed. Undo that edit, or train a new run with model.init set to this one."
        )
    return leaf


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
