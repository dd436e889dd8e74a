"""JAX, optax and NumPy, imported on first use.

A method's file holds its settings, so checking a recipe imports it. A typo should not wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["jax", "jnp", "np", "optax"]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
else:
    jax, jnp, np, optax = map(_Deferred, ("jax", "jax.numpy", "numpy", "optax"))
