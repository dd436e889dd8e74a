"""A genetic algorithm (Such et al. 2017, arXiv 1712.06567), with tournaments and crossover."""

from __future__ import annotations

from typing import NamedTuple, Self

from pydantic import Field

from covey.evolution.deferred import jax, jnp
from covey.evolution.strategy import Matrices, Scheduled, Share, Sigma, State, portion, require_memory
from covey.fitness import centered_ranks
from covey.recipe.es import Population
from covey.recipe.settings import Real, Whole


class Parents(NamedTuple):
    weights: jax.Array  # [parents, weights], best first
    ranks: jax.Array  # [parents], equal where they tied


class Ga(Scheduled):
    """A genetic algorithm: keep the elites, and mutate the winners of tournaments. The model is the best."""

    population: Population = 64
    sigma: Sigma = 0.02
    elite_fraction: Real = Field(0.05, gt=0, lt=1)
    """The share of members that go on unchanged. At least one does, and at least one does not."""
    parent_fraction: Share = 0.25
    """The share of members, best first, that enter the tournaments. The elites always do."""
    tournament: Whole = Field(3, ge=1, le=1000)
    """Parents drawn for each tournament, which the best of them wins."""
    crossover: Real = Field(0.0, ge=0, le=1)
    """The chance that a child has two parents, and takes each weight from either."""

    @property
    def elites(self) -> int:
        return min(portion(self.elite_fraction, self.population), self.population - 1)

    @property
    def parents(self) -> int:
        return max(portion(self.parent_fraction, self.population), self.elites)

    def fitted(self, size: int, matrices: Matrices | None = None) -> Self:
        require_memory(
            f'"{self.name}" keeps {self.parents:,} parents of {size:,} weights',
            self.parents * size,
            copies=4,
            way_out='Use a smaller population or parent_fraction, or "vanilla-es", which keeps none.',
        )
        return self

    def init(self, mean: jax.Array, key: jax.Array) -> State:
        parents = Parents(jnp.tile(mean, (self.parents, 1)), jnp.zeros(self.parents, mean.dtype))
        return super().init(mean, key)._replace(own=parents)

    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        parents: Parents = state.own
        # All choices in one draw, since each draw is slow to compile. Its key is none of the noise's.
        drawn, mixed = 2 * self.tournament, state.mean.size if self.crossover else 0
        bits = jax.random.bits(self.key(state, self.population + member_id), (drawn + 1 + mixed,), jnp.uint32)
        entrants = bits[:drawn].reshape(2, -1) % self.parents
        one, other = (parents.weights[row[jnp.argmax(parents.ranks[row])]] for row in entrants)
        if self.crossover:
            crosses = bits[drawn] % 2**24 < self.crossover * 2**24
            one = jnp.where(crosses & (bits[drawn + 1 :] % 2 == 1), other, one)
        child = one + self.spread(state) * self.noise(state, member_id)
        return jnp.where(member_id < self.elites, parents.weights[member_id % self.elites], child)

    def update(self, state: State, fitness: jax.Array) -> State:
        best = jnp.argsort(-fitness, stable=True)[: self.parents]  # an elite keeps its place in a tie
        weights = jax.vmap(self.member, (None, 0))(state, best)
        return state._replace(mean=weights[0], own=Parents(weights, centered_ranks(fitness)[best]))
