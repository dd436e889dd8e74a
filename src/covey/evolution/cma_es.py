"""CMA-ES with a full covariance matrix (Hansen 2016, arXiv 1604.00772). The update is in cma.py."""

from __future__ import annotations

import logging
from typing import Self

from covey.evolution.cma import Cma, Rates, Shape, epsilon
from covey.evolution.strategy import Matrices, require_memory
from covey.lazy import jax, jnp

_SLOW_ABOVE = 3000  # weights
_EXACT = "highest"  # a GPU's default keeps three digits, too few for a matrix's short axes

log = logging.getLogger(__name__)


class CmaEs(Cma):
    """CMA-ES: adapt sigma and a full covariance matrix. It suits up to a few thousand weights."""

    def fitted(self, size: int, matrices: Matrices | None = None) -> Self:
        matrix = f'"{self.name}" needs a {size:,} x {size:,} covariance matrix'
        way_out = 'Use "sep-cma-es", or fewer weights: for a policy, a smaller model.hidden.'
        require_memory(matrix, size**2, copies=8, way_out=way_out)
        if size > _SLOW_ABOVE:
            log.warning(f"{matrix}, which is slow to learn and to decompose. {way_out}")
        return self

    def identity(self, mean: jax.Array) -> jax.Array:
        return jnp.eye(mean.size, dtype=mean.dtype)

    def shaped(self, root: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.matmul(noise, root, precision=_EXACT)

    def outer(self, weights: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.matmul((weights[:, None] * rows).T, rows, precision=_EXACT)

    def variances(self, covariance: jax.Array) -> jax.Array:
        return covariance.diagonal()

    def factored(self, shape: Shape, rates: Rates) -> Shape:
        def decomposed(shape: Shape) -> Shape:
            values, axes = jnp.linalg.eigh(shape.covariance)
            # Rounding can leave the least eigenvalue at or below zero.
            floor = values[-1] * epsilon(values)
            lift = jnp.maximum(0, floor - values[0])
            values = jnp.maximum(values + lift, floor)
            return shape._replace(
                covariance=shape.covariance + lift * self.identity(values),
                root=self.outer(jnp.sqrt(values), axes.T),
                condition=values[-1] / values[0],
            )

        # Section B.2: decompose so seldom that a step costs n^2 on average, not n^3.
        gap = max(1, int(1 / (10 * len(shape.path) * (rates.c_1 + rates.c_mu))))
        new: Shape = jax.lax.cond(shape.updates % gap == 0, decomposed, lambda shape: shape, shape)
        return new
