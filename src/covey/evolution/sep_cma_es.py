"""CMA-ES with a diagonal covariance (Ros and Hansen 2008, PPSN X). The update is in cma.py."""

from __future__ import annotations

from covey.evolution.cma import Cma, Rates, Shape, epsilon
from covey.lazy import jax, jnp


class SepCmaEs(Cma):
    """CMA-ES with a variance for each weight and no correlations. It suits any number of weights."""

    def speedup(self, n: int) -> float:
        return (n + 2) / 3  # n numbers to learn, not n^2 / 2

    def identity(self, mean: jax.Array) -> jax.Array:
        return jnp.ones_like(mean)

    def shaped(self, root: jax.Array, noise: jax.Array) -> jax.Array:
        return noise * jnp.broadcast_to(root, noise.shape)

    def outer(self, weights: jax.Array, rows: jax.Array) -> jax.Array:
        return weights @ rows**2

    def variances(self, covariance: jax.Array) -> jax.Array:
        return covariance

    def factored(self, shape: Shape, rates: Rates) -> Shape:
        variances = jnp.maximum(shape.covariance, epsilon(shape.covariance) ** 2)
        return shape._replace(
            covariance=variances, root=jnp.sqrt(variances), condition=variances.max() / variances.min()
        )
