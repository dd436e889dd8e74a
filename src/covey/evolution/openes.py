"""OpenAI's evolution strategy (Salimans et al. 2017, arXiv 1703.03864)."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from pydantic import Field

from covey.errors import UsageError
from covey.evolution import lowrank
from covey.evolution.blockwise import blockwise
from covey.evolution.strategy import LearningRate, Matrices, Mirrored, Sigma, State, signed
from covey.fitness import centered_ranks
from covey.lazy import jax, jnp, optax
from covey.recipe.es import CONSTANT, LrSchedule, Population
from covey.recipe.settings import Real, Whole


class OpenEs(Mirrored):
    """OpenAI's ES: Adam on a gradient estimated from the centred ranks of mirrored pairs."""

    model_defaults: ClassVar[dict[str, Any]] = {"hidden": (64, 64), "obs_clip": 5.0}
    lr_follows_sigma: ClassVar[bool] = True

    population: Population = 64
    sigma: Sigma = 0.02
    lr: LearningRate = 0.01
    lr_schedule: LrSchedule = CONSTANT
    l2: Real = Field(0.005, ge=0)
    """The weight decay, which is added to the gradient before Adam."""
    rank: Whole = Field(0, ge=0, le=1024)
    """The rank of a member's noise in each MLP layer. Low rank is faster on a device; 0 is dense noise."""

    _matrices: Matrices = ()

    @property
    def elites(self) -> int:
        """The number of members that the mean moves toward."""
        return self.population // 2

    def fitted(self, size: int, matrices: Matrices | None = None) -> Self:
        if self.rank and not matrices:
            raise UsageError("Low-rank noise needs the layers of an MLP policy. Leave method.rank out.")
        fitted = self.model_copy()
        fitted._matrices = tuple(matrices or ())
        return fitted

    def init(self, mean: jax.Array, key: jax.Array) -> State:
        return super().init(mean, key)._replace(own=optax.scale_by_adam().init(mean))

    def update(self, state: State, fitness: jax.Array) -> State:
        ranks = centered_ranks(fitness)
        if self._replaced is None:  # then a pair shares its noise
            ranks = ranks[::2] - ranks[1::2]
        # Not divided by sigma, as in OpenAI's code: Adam ignores the scale, but l2 is relative to it.
        ascent = self.weighted_noise(state, jnp.arange(len(ranks)), ranks) / self.population
        change, adam = optax.scale_by_adam().update(ascent - self.l2 * state.mean, state.own)
        return state._replace(mean=state.mean + self.lr_schedule.at(self.lr, state.step) * change, own=adam)

    def factors(self, state: State, member_id: jax.Array) -> lowrank.Factors:
        """Return a low-rank member's offset from the mean, for callers that need not multiply it out."""
        return self._drawn(state, member_id // 2, signed(member_id, self.spread(state)))

    def noise(self, state: State, direction: jax.Array) -> jax.Array:
        return (
            lowrank.dense(self._drawn(state, direction, 1)) if self.rank else super().noise(state, direction)
        )

    def weighted_noise(self, state: State, directions: jax.Array, weights: jax.Array) -> jax.Array:
        def term(directions: jax.Array, weights: jax.Array) -> jax.Array:
            return lowrank.dense(jax.vmap(self._drawn, (None, 0, 0))(state, directions, weights))

        if not self.rank or self._replaced is not None:
            return super().weighted_noise(state, directions, weights)
        numbers = lowrank.numbers(self._matrices, self.rank)
        total: jax.Array = blockwise(term, directions, weights.astype(state.mean.dtype), numbers, self._axis)
        return total

    def _drawn(self, state: State, direction: jax.Array, scale: Any) -> lowrank.Factors:
        return lowrank.draw(self.key(state, direction), self._matrices, self.rank, scale)
