"""Parameter-exploring policy gradients with symmetric sampling (Sehnke et al. 2010, Neural Networks 23).

Centred ranks stand in for the paper's normalised rewards, which need the best possible reward.
"""

from __future__ import annotations

from pydantic import Field, field_validator

from covey.evolution.separable import Separable
from covey.evolution.strategy import LearningRate, State, limited, signed, whole_pairs
from covey.fitness import centered_ranks
from covey.lazy import jax, jnp
from covey.recipe.es import CONSTANT, LrSchedule
from covey.recipe.settings import Real


class Pgpe(Separable):
    """PGPE: a mirrored pair's difference moves the mean, and its sum moves each weight's sigma."""

    lr: LearningRate = 1.0
    lr_schedule: LrSchedule = CONSTANT
    sigma_lr: Real = Field(0.2, ge=0)
    """The step size of the sigmas."""
    max_sigma_change: Real = Field(0.2, ge=0, lt=1)
    """The largest change of a sigma in one step, as a share of that sigma."""

    _whole_pairs = field_validator("population")(whole_pairs)

    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        offset = state.own * self.noise(state, member_id // 2)
        return state.mean + signed(member_id, offset)

    def update(self, state: State, fitness: jax.Array) -> State:
        plus, minus = centered_ranks(fitness).reshape(-1, 2).T / self.population
        # The ranks sum to 0. So the baseline is 0, and the sum of r (z^2 - 1) is that of r z^2.
        to_mean, to_sigma = self.moments(state, plus - minus, plus + minus)
        change = jnp.clip(self.sigma_lr * to_sigma, -self.max_sigma_change, self.max_sigma_change)
        return state._replace(
            mean=state.mean + self.lr_schedule.at(self.lr, state.step) * state.own * to_mean,
            own=limited(self, state.own * (1 + change), state.own),
        )
