"""Augmented Random Search (Mania et al. 2018, arXiv 1803.07055), variant V2-t."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from covey.evolution.strategy import LearningRate, Mirrored, Share, Sigma, State, portion
from covey.fitness import is_flat
from covey.lazy import jax, jnp
from covey.recipe.es import CONSTANT, SIGMA, LrSchedule, Population


class Ars(Mirrored):
    """Augmented Random Search: step along the best directions, scaled by the spread of their rewards."""

    probes_by_default: ClassVar[bool] = True
    lr_follows_sigma: ClassVar[bool] = True

    population: Population = 32
    sigma: Sigma = Field(0.03, description=f"{SIGMA} If you set only lr, sigma is 0.03.")
    lr: LearningRate = Field(
        0.02, description='The step size. "auto" is two thirds of sigma. If you set only sigma, lr is 0.02.'
    )
    lr_schedule: LrSchedule = CONSTANT
    elite_fraction: Share = 0.5
    """The share of directions (mirrored pairs) that the update uses, best first. At least one is used."""

    def update(self, state: State, fitness: jax.Array) -> State:
        kept = portion(self.elite_fraction, self.population // 2)
        pairs = fitness.reshape(-1, 2)
        best = jnp.argsort(-pairs.max(axis=1))[:kept]  # Algorithm 2, line 6
        # The step ignores their scale, but their squares could overflow.
        rewards = jnp.ldexp(pairs[best], -jnp.frexp(abs(pairs[best]).max())[1])
        # The kept rewards can all be equal while the others differ, for example at a task's highest score.
        spread = jnp.where(is_flat(rewards.ravel()), jnp.inf, rewards.std())
        lr = self.lr_schedule.at(self.lr, state.step)
        weights = lr * (rewards[:, 0] - rewards[:, 1]) / (kept * spread)  # line 7
        return state._replace(mean=state.mean + self.weighted_noise(state, best, weights))
