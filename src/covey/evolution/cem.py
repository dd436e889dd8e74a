"""The cross-entropy method with a diagonal covariance (Pourchot and Sigaud 2019, arXiv 1810.01222)."""

from __future__ import annotations

from typing import Self

from pydantic import Field

from covey.evolution.separable import Separable
from covey.evolution.strategy import Share, State, limited, portion
from covey.fitness import by_rank, log_weights
from covey.lazy import jax, jnp
from covey.recipe.settings import Real


class Cem(Separable):
    """The cross-entropy method: refit each weight's mean and variance to the best members."""

    elite_fraction: Share = 0.5
    """The share of members that the Gaussian is refitted to. At least one member is used."""
    floor: Real = Field(1e-3, ge=0)
    """A variance added to every weight's, so that the search does not collapse early."""
    final_floor: Real = Field(1e-5, ge=0)
    """The value that the floor decays to, if the floor starts higher."""
    floor_decay: Real = Field(0.95, ge=0, le=1)
    """The factor by which the floor's distance from final_floor shrinks in each step."""

    def at_sigma(self, sigma: float) -> Self:
        """Scale the floors too, because they are variances and would undo a small sigma."""
        scale = (sigma / self.sigma) ** 2
        floors = {"floor": scale * self.floor, "final_floor": scale * self.final_floor}
        return super().at_sigma(sigma).model_copy(update=floors)

    @property
    def elites(self) -> int:
        return portion(self.elite_fraction, self.population)

    def update(self, state: State, fitness: jax.Array) -> State:
        weights = by_rank(fitness, log_weights(self.elites + 1))
        # The variance is taken around the old mean. The new mean would shrink it before the search has moved.
        shift, square = self.moments(state, weights, weights)
        final = min(self.floor, self.final_floor)
        floor = final + (self.floor - final) * self.floor_decay ** state.step.astype(state.mean.dtype)
        return state._replace(
            mean=state.mean + state.own * shift,  # (1)
            own=limited(self, jnp.sqrt(state.own**2 * square + floor), state.own),  # (3)
        )
