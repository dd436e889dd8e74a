"""OpenAI's evolution strategy (Salimans et al. 2017, arXiv 1703.03864)."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import Field

from covey.evolution.deferred import jax, jnp, optax
from covey.evolution.strategy import LearningRate, Mirrored, Sigma, State
from covey.fitness import centered_ranks
from covey.recipe.es import CONSTANT, LrSchedule, Population
from covey.recipe.settings import Real


class OpenEs(Mirrored):
    """OpenAI's ES: Adam on a gradient estimated from the centred ranks of mirrored pairs."""

    model_defaults: ClassVar[dict[str, Any]] = {"hidden": (64, 64), "std_floor": 0.1, "obs_clip": 5.0}

    population: Population = 64
    sigma: Sigma = 0.02
    lr: LearningRate = 0.01
    lr_schedule: LrSchedule = CONSTANT
    l2: Real = Field(0.005, ge=0)
    """Weight decay, added to the gradient before Adam."""

    def init(self, mean: jax.Array, key: jax.Array) -> State:
        return super().init(mean, key)._replace(own=optax.scale_by_adam().init(mean))

    def update(self, state: State, fitness: jax.Array) -> State:
        ranks = centered_ranks(fitness).reshape(-1, 2)
        # Not divided by sigma, as in OpenAI's code: Adam ignores the scale, but l2 is relative to it.
        ascent = (
            self.weighted_noise(state, jnp.arange(len(ranks)), ranks[:, 0] - ranks[:, 1]) / self.population
        )
        change, adam = optax.scale_by_adam().update(ascent - self.l2 * state.mean, state.own)
        return state._replace(mean=state.mean + self.lr_schedule.at(self.lr, state.step) * change, own=adam)
