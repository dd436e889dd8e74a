"""A genetic algorithm (Such et al. 2017, arXiv 1712.06567), with tournaments and crossover."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field

from covey.evolution.strategy import Matrices, Scheduled, Share, Sigma, State, portion, require_memory
from covey.fitness import centered_ranks
from covey.lazy import jax, jnp
from covey.recipe.es import Population
from covey.recipe.settings import AnyCase, Real, Whole

_TOUCHED, _RARE, _LEAP, _LARGEST = 0.1, 0.05, 100, 1e6  # the constants of ERL's mutation


class Parents(NamedTuple):
    weights: jax.Array  # [parents, weights], best first
    ranks: jax.Array  # [parents], equal where they tied


class Ga(Scheduled):
    """A genetic algorithm: keep the elites, and mutate the winners of tournaments. The model is the best."""

    population: Population = 64
    sigma: Sigma = 0.02
    elite_fraction: Real = Field(0.05, gt=0, lt=1)
    """The share of members that survive unchanged. At least one does, and at least one does not."""
    parent_fraction: Share = 0.25
    """The share of members, best first, that enter the tournaments. The elites always do."""
    tournament: Whole = Field(3, ge=1, le=1000)
    """The number of parents drawn for each tournament. The best of them wins."""
    crossover: Real = Field(0.0, ge=0, le=1)
    """The probability that a child has two parents, and takes each crossover unit from either."""
    crossover_unit: Annotated[Literal["weight", "neuron"], AnyCase] = "weight"
    """What a child takes from one parent: each "weight", or in an MLP all the weights into a "neuron"."""
    mutation: Annotated[Literal["additive", "relative"], AnyCase] = "additive"
    """Either "additive" noise on every weight, or ERL's "relative" noise on a tenth, scaled by their size."""

    _matrices: Matrices = ()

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
        fitted = self.model_copy()
        fitted._matrices = tuple(matrices or ()) if self.crossover_unit == "neuron" else ()
        return fitted

    def init(self, mean: jax.Array, key: jax.Array) -> State:
        parents = Parents(jnp.tile(mean, (self.parents, 1)), jnp.zeros(self.parents, mean.dtype))
        return super().init(mean, key)._replace(own=parents)

    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        parents: Parents = state.own
        # One draw makes all the choices, since each draw is slow to compile. The noise uses other keys.
        drawn, mixed = 2 * self.tournament, state.mean.size if self.crossover else 0
        bits = jax.random.bits(self.key(state, self.population + member_id), (drawn + 1 + mixed,), jnp.uint32)
        candidates = bits[:drawn].reshape(2, -1) % self.parents
        one, other = (parents.weights[row[jnp.argmax(parents.ranks[row])]] for row in candidates)
        if self.crossover:
            crosses = bits[drawn] % 2**24 < self.crossover * 2**24
            one = jnp.where(crosses & self._by_unit(bits[drawn + 1 :] % 2 == 1), other, one)
        child = self._mutated(state, member_id, one)
        return jnp.where(member_id < self.elites, parents.weights[member_id % self.elites], child)

    def update(self, state: State, fitness: jax.Array) -> State:
        best = jnp.argsort(-fitness, stable=True)[: self.parents]  # an elite keeps its place in a tie
        weights = jax.vmap(self.scored, (None, 0))(state, best)
        return state._replace(mean=weights[0], own=Parents(weights, centered_ranks(fitness)[best]))

    def _by_unit(self, choices: jax.Array) -> jax.Array:
        """A neuron's weights are a column, and all follow the choice of the first."""
        blocks, start = [], 0
        for rows, columns in self._matrices:
            blocks.append(jnp.tile(choices[start : start + columns], rows))
            start += rows * columns
        return jnp.concatenate(blocks) if blocks else choices

    def _mutated(self, state: State, member_id: jax.Array, weights: jax.Array) -> jax.Array:
        noise = self.noise(state, member_id)
        change: jax.Array = self.spread(state) * noise
        if self.mutation == "additive":
            return weights + change
        # Khadka and Tumer 2018, arXiv 1805.07917, Algorithm 3: a few weights jump, and a few are reset.
        chance = (
            jax.random.uniform(self.key(state, 2 * self.population + member_id), weights.shape) / _TOUCHED
        )
        relative = change * abs(weights) * jnp.where(chance < 2 * _RARE, _LEAP, chance < 1)
        mutated = jnp.clip(jnp.where(chance < _RARE, noise, weights + relative), -_LARGEST, _LARGEST)
        # The paper starts from independent members. These start from one model, which may be all 0.
        return jnp.where(state.step == 0, weights + change, mutated)
