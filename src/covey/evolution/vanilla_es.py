"""The canonical (mu, lambda) evolution strategy (Chrabaszcz et al. 2018, arXiv 1802.08842)."""

from __future__ import annotations

from covey.evolution.strategy import Scheduled, Share, Sigma, State, portion
from covey.fitness import by_rank, log_weights
from covey.lazy import jax, jnp
from covey.recipe.es import Population


class VanillaEs(Scheduled):
    """The (mu, lambda) strategy: move to a weighted mean of the best members."""

    population: Population = 128
    sigma: Sigma = 0.02
    elite_fraction: Share = 0.125
    """The share of members that are averaged into the new mean, mu / lambda. At least one is used."""

    @property
    def elites(self) -> int:
        return portion(self.elite_fraction, self.population)

    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        offset: jax.Array = self.spread(state) * self.noise(state, member_id)
        return state.mean + offset

    def update(self, state: State, fitness: jax.Array) -> State:
        weights = by_rank(fitness, log_weights(self.elites + 0.5))
        step = self.weighted_noise(state, jnp.arange(self.population), weights)  # Algorithm 2
        return state._replace(mean=state.mean + self.spread(state) * step)
