"""Active covariance matrix adaptation, whatever the matrix's form (Hansen 2016, arXiv 1604.00772).

Equation numbers are that tutorial's. Where pycma's constants differ from it, they are marked.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import NamedTuple

from covey.evolution.blockwise import blockwise
from covey.evolution.strategy import State, Strategy, limited
from covey.fitness import by_rank, log_weights
from covey.lazy import jax, jnp


def epsilon(x: jax.Array) -> float:
    """Return the machine epsilon of an array's type."""
    return float(x.__array_namespace__().finfo(x.dtype).eps)


class Rates(NamedTuple):
    positive: list[float]  # the weights of the better half, best first
    negative: list[float]  # the weights of the worse half
    c_sigma: float
    d_sigma: float
    c_c: float
    c_1: float
    c_mu: float


class Shape(NamedTuple):
    """The distribution around the mean, and its evolution paths."""

    sigma: jax.Array
    covariance: jax.Array  # its diagonal averages 1
    root: jax.Array  # its symmetric square root, as last computed
    condition: jax.Array  # its condition number, as last computed
    sigma_path: jax.Array
    path: jax.Array
    updates: jax.Array  # the steps that were not flat


class Cma(Strategy):
    """CMA-ES. A subclass says how the covariance is stored."""

    @abstractmethod
    def identity(self, mean: jax.Array) -> jax.Array: ...

    @abstractmethod
    def shaped(self, root: jax.Array, noise: jax.Array) -> jax.Array:
        """Multiply each row of noise by the root."""

    @abstractmethod
    def outer(self, weights: jax.Array, rows: jax.Array) -> jax.Array:
        """Return the weighted sum of each row's outer product with itself."""

    @abstractmethod
    def variances(self, covariance: jax.Array) -> jax.Array: ...

    @abstractmethod
    def factored(self, shape: Shape, rates: Rates) -> Shape:
        """Recompute `root` and `condition`, if that is due."""

    def speedup(self, n: int) -> float:
        """Return how much faster this form of covariance can be learnt than a full matrix."""
        return 1.0

    def rates(self, n: int) -> Rates:
        """Compute Table 1 in Python numbers, because n squared overflows int32."""
        middle = (self.population + 1) / 2
        positive = log_weights(middle)  # (49)
        negative = [math.log(middle / rank) for rank in range(len(positive) + 1, self.population + 1)]
        mu, mu_negative = (sum(half) ** 2 / sum(w * w for w in half) for half in (positive, negative))
        c_sigma = min(0.5, (mu + 2) / (n + mu + 3))  # (55), as pycma
        d_sigma = 1 + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1) + c_sigma
        c_c = (4 + mu / n) / (n + 4 + 2 * mu / n)  # (56)
        c_1 = self.speedup(n) * min(1, self.population / 6) * 2 / ((n + 1.3) ** 2 + mu)  # (57), as pycma
        c_mu = min(1 - c_1, self.speedup(n) * 2 * (0.25 + mu + 1 / mu - 2) / ((n + 2) ** 2 + mu))  # (58)
        # (50) to (53). The last keeps the covariance positive definite.
        limit = min(1 + c_1 / c_mu, 1 + 2 * mu_negative / (mu + 2), (1 - c_1 - c_mu) / (n * c_mu))
        scale = limit / -sum(negative)
        return Rates(positive, [scale * w for w in negative], c_sigma, d_sigma, c_c, c_1, c_mu)

    def init(self, mean: jax.Array, key: jax.Array) -> State:
        one, zeros, identity = jnp.ones((), mean.dtype), jnp.zeros_like(mean), self.identity(mean)
        shape = Shape(self.sigma * one, identity, identity, one, zeros, zeros, jnp.zeros((), jnp.uint32))
        return super().init(mean, key)._replace(own=shape)

    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        shape: Shape = state.own
        noise = self.noise(state, member_id)  # (38)
        return state.mean + shape.sigma * self.shaped(shape.root, noise)  # (39), (40)

    def spread(self, state: State) -> jax.Array:
        shape: Shape = state.own
        return shape.sigma

    def update(self, state: State, fitness: jax.Array) -> State:
        old: Shape = state.own
        n, dtype = state.mean.size, state.mean.dtype
        positive, negative, c_sigma, d_sigma, c_c, c_1, c_mu = rates = self.rates(n)
        weights = jnp.stack([by_rank(fitness, positive), by_rank(fitness, positive + negative)], axis=1)
        weights = weights.astype(dtype)

        def term(members: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
            # The root is symmetric, so C^(-1/2) y is the noise itself.
            noise, active = jax.vmap(self.noise, (None, 0))(state, members), weights[:, 1]
            active = jnp.where(active < 0, active * n / (jnp.sum(noise**2, axis=1) + 1e-18), active)  # (46)
            return weights[:, 0] @ noise, self.outer(active, self.shaped(old.root, noise))

        noise, rank_mu = blockwise(term, jnp.arange(self.population), weights, n)
        step = self.shaped(old.root, noise)  # (41)
        # This uses the weights as shared among ties. With the table's own, sigma would shrink on a plateau.
        mu = 1 / jnp.sum(weights[:, 0] ** 2)

        sigma_path = (1 - c_sigma) * old.sigma_path + jnp.sqrt(c_sigma * (2 - c_sigma) * mu) * noise  # (43)
        length, expected = jnp.linalg.norm(sigma_path), math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))
        sigma = old.sigma * jnp.exp(jnp.minimum(1, c_sigma / d_sigma * (length / expected - 1)))  # (44)

        updates = old.updates + 1
        filled = -jnp.expm1(2 * math.log1p(-c_sigma) * updates.astype(dtype))
        steady = (length**2 / filled < n * (2 + 4 / (n + 1))).astype(dtype)  # h_sigma, as pycma
        path = (1 - c_c) * old.path + steady * jnp.sqrt(c_c * (2 - c_c) * mu) * step  # (45)
        decay = c_1 * (1 - (1 - steady) * c_c * (2 - c_c)) + c_mu * (1 + sum(negative))
        rank_one = self.outer(jnp.ones(1, dtype), path[None])
        covariance = old.covariance + (c_1 * rank_one + c_mu * rank_mu - decay * old.covariance)  # (47)

        # All the scale moves into sigma, or sigma and the covariance could drift apart until one overflows.
        scale = jnp.sqrt(jnp.mean(self.variances(covariance)))
        new = Shape(
            limited(self, sigma * scale, old.sigma),
            covariance / scale**2,
            old.root / scale,
            old.condition,
            sigma_path,
            path / scale,
            updates,
        )
        return state._replace(mean=state.mean + old.sigma * step, own=self.factored(new, rates))  # (42)
