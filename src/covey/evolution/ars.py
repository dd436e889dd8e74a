"""Augmented Random Search (Mania et al. 2018, arXiv 1803.07055), variant V2-t."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from covey.evolution.deferred import jax, jnp
from covey.evolution.strategy import LearningRate, Mirrored, Population, Sigma, State, weighted_noise
from covey.fitness import failures_last, is_flat
from covey.recipe.settings import Whole


class Ars(Mirrored):
    """Augmented Random Search: step along the best directions, scaled by the spread of their rewards."""

    population: Population = 32
    sigma: Sigma = 0.03
    lr: LearningRate = 0.02
    kept: Whole | None = Field(None, ge=1)
    """How many of the best directions (mirrored pairs) the update uses. Unset: half of them."""

    @model_validator(mode="after")
    def _enough_directions(self) -> Self:
        if self.kept and 2 * self.kept > self.population:
            raise ValueError(
                f"method.kept = {self.kept} is more than the {self.population // 2} directions of "
                f"method.population = {self.population}. Lower method.kept, or raise method.population."
            )
        return self

    def update(self, state: State, fitness: jax.Array) -> State:
        kept = self.kept or max(1, self.population // 4)
        pairs = failures_last(fitness).reshape(-1, 2)
        best = jnp.argsort(-pairs.max(axis=1))[:kept]  # Algorithm 2, line 6
        rewards = pairs[best]
        # The kept rewards can all be equal while the others differ: at a task's ceiling, for one.
        spread = jnp.where(is_flat(rewards.ravel()), jnp.inf, rewards.std())
        weights = self.lr * (rewards[:, 0] - rewards[:, 1]) / (kept * spread)  # line 7
        return state._replace(mean=state.mean + weighted_noise(state, best, weights))
