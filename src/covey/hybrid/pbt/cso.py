"""PBT with the competitive swarm optimiser's rule (Zheng et al. 2025, arXiv 2501.15129)."""

from __future__ import annotations

from typing import Any

from pydantic import field_validator

from covey.hybrid.pbt.pbt import PbtSettings, Roster
from covey.lazy import np


class PbtCso(PbtSettings):
    """PBT-CSO: in random pairs, the loser copies the winner, and its settings move toward the winner's."""

    @field_validator("population")
    @classmethod
    def _whole_pairs(cls, population: int) -> int:
        if population % 2:
            raise ValueError(f"members compete in pairs, so use {population - 1} or {population + 1}")
        return population

    def select(self, roster: Roster, fitness: Any, rng: np.random.Generator) -> Roster:
        one, other = rng.permutation(self.population).reshape(2, -1)
        decided = fitness[one] != fitness[other]  # a tie replaces no one
        winners, losers = np.where(fitness[one] > fitness[other], [one, other], [other, one])[:, decided]
        x = self.space.positions(roster.settings)
        inertia, pull = rng.random((2, *x[losers].shape))
        roster.velocity[losers] = inertia * roster.velocity[losers] + pull * (x[winners] - x[losers])
        roster.settings[losers] = self.space.values(x[losers] + roster.velocity[losers])
        roster.parents[losers] = winners
        return roster
