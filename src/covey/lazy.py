"""JAX, optax and NumPy, imported on first use.

A method's module holds its settings, so validating a recipe imports that module. With these stand-ins, a typo
in a recipe is reported without waiting for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["jax", "jnp", "np", "optax"]


class _LazyModule:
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
    jax, jnp, np, optax = map(_LazyModule, ("jax", "jax.numpy", "numpy", "optax"))
