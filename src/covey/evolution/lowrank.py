"""Low-rank noise (EGGROLL, Sarkar et al. 2025, arXiv 2511.16652): A Bᵀ / √rank on each matrix.

Its entries have variance 1, like those of dense noise, and a sum over many members has full rank.
"""

from __future__ import annotations

import math
from itertools import accumulate

from covey.evolution.strategy import Matrices
from covey.lazy import jax, jnp

# For each matrix, A / √rank as [..., rank, rows] and B as [..., rank, columns].
Factors = list[tuple["jax.Array", "jax.Array"]]


def numbers(matrices: Matrices, rank: int) -> int:
    """Count the random numbers that make up one direction."""
    return rank * sum(map(sum, matrices))


def draw(key: jax.Array, matrices: Matrices, rank: int, scale: jax.Array) -> Factors:
    """Draw one direction, multiplied by `scale`."""
    drawn = jax.random.normal(key, (rank, numbers(matrices, 1)), jnp.float32)
    *cuts, _ = accumulate(side for shape in matrices for side in shape)
    pieces = jnp.split(drawn, cuts, axis=1)
    return [(a * (scale / math.sqrt(rank)), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]


def dense(factors: Factors) -> jax.Array:
    """Multiply the factors out to flat weights, summed over any leading axes."""
    products = (
        left.reshape(-1, left.shape[-1]).T @ right.reshape(-1, right.shape[-1]) for left, right in factors
    )
    return jnp.concatenate([product.ravel() for product in products])
