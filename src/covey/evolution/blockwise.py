"""Sums over a population's noise, without holding all of the noise in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from covey.lazy import jax, jnp

_BLOCK_WEIGHTS = 2**18  # numbers drawn at once: enough for a vector unit, and few enough to stay cached


def blockwise(
    term: Callable[[jax.Array, jax.Array], Any],
    directions: jax.Array,
    weights: jax.Array,
    size: int,
    axis: str | None = None,
) -> Any:
    """Sum `term(directions, weights)` over blocks of directions, so that only one block is in memory.

    `size` is how many numbers make up a direction. The last block is padded with weights of zero.
    The devices of `axis` share the blocks, if there is enough work to outweigh their communication.
    """
    devices = jax.lax.axis_size(axis) if axis and len(directions) * size > _BLOCK_WEIGHTS // 8 else 1
    blocks = devices * -(-len(directions) // (devices * max(1, _BLOCK_WEIGHTS // size)))
    rows = -(-len(directions) // blocks)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, blocks * rows - len(x))] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(devices, -1, rows, *x.shape[1:])[jax.lax.axis_index(axis) if devices > 1 else 0]

    def add(total: Any, block: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, term(*block)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, directions[:rows], weights[:rows]))
    total = jax.lax.scan(add, zeros, (split(directions), split(weights)))[0]
    return jax.lax.psum(total, axis) if devices > 1 else total
