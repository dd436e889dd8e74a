"""Separable natural evolution strategies (Wierstra et al. 2011, arXiv 1106.4487)."""

from __future__ import annotations

import math

from pydantic import Field

from covey.evolution.separable import Separable
from covey.evolution.strategy import LearningRate, State, limited
from covey.fitness import by_rank, log_weights
from covey.lazy import jax, jnp
from covey.recipe.es import CONSTANT, LrSchedule
from covey.recipe.settings import Real


class Snes(Separable):
    """Separable NES: follow the natural gradient of each weight's mean and sigma."""

    lr: LearningRate = 1.0
    lr_schedule: LrSchedule = CONSTANT
    sigma_lr: Real | None = Field(None, ge=0)
    """The step size of the sigmas' logarithms. The default for n weights is (3 + ln n) / (5 sqrt n)."""

    def update(self, state: State, fitness: jax.Array) -> State:
        n = state.mean.size
        sigma_lr = (3 + math.log(n)) / (5 * math.sqrt(n)) if self.sigma_lr is None else self.sigma_lr
        utility = by_rank(fitness, log_weights(self.population / 2 + 1)) - 1 / self.population
        # The utilities sum to 0, so the sum of u (z^2 - 1) is that of u z^2.
        to_mean, to_sigma = self.moments(state, utility, utility)
        return state._replace(
            mean=state.mean + self.lr_schedule.at(self.lr, state.step) * state.own * to_mean,
            own=limited(self, state.own * jnp.exp(sigma_lr / 2 * to_sigma), state.own),
        )
