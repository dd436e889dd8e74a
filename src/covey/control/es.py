"""Training a policy with any evolution strategy: score the members, then apply the results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control import scoring
from covey.control.device.generation import CompiledSearch
from covey.control.episodes import Episodes
from covey.control.policy import Policy
from covey.control.task import ControlTask
from covey.evolution.search import Search
from covey.evolution.strategy import Strategy
from covey.recipe.settings import Recipe
from covey.run.diagnostics import members_failed
from covey.run.protocols import Arrays, Blocks, Check, Row


class EsTrainer:
    checks: Mapping[Check, int] = {scoring.flat: 1, members_failed: 1}

    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, Strategy)  # the catalog pairs them
        self._strategy, self._seed, self._task, self._policy = recipe.method, recipe.seed, task, policy
        self._shift = self._strategy.shift_for(task.survival_bonus)
        fitted = self._strategy.fitted(policy.weights.size, policy.network.matrices)
        self._search: Search | CompiledSearch = (
            CompiledSearch(fitted, policy, recipe.seed, task.device, self._shift)
            if task.device
            else Search(fitted, policy.weights, recipe.seed)
        )
        self._step = 0

    def step(self) -> Row:
        if isinstance(self._search, CompiledSearch):
            return self._commit(*self._search.stepped(self._policy, self._starts()))
        return self.apply(self.score(np.arange(self._strategy.population)))

    def score(self, members: NDArray[np.int64]) -> Episodes:
        """The episodes of some of this step's members, member by member. It changes nothing."""
        search, starts = self._on_host(), self._starts()
        players = np.repeat(members, len(starts))
        return self._task.play(
            self._policy,
            np.tile(starts, len(members)),
            weights=lambda rows: search.members(players[rows]),
            observe=self._policy.architecture.normalize,
        )

    def apply(self, episodes: Episodes) -> Row:
        """Update from the episodes of the whole population."""
        search = self._on_host()
        fitness = scoring.fitness(episodes, self._strategy.population, self._shift)
        return self._commit(search.told(fitness), episodes, fitness, search.sigma)

    def _commit(
        self, search: Search | CompiledSearch, episodes: Episodes, fitness: NDArray[Any], sigma: float
    ) -> Row:
        metrics = scoring.report(episodes, fitness, self._task.description.parts, self._step)
        scoring.check_finite(search.mean, self._step)
        moments, metrics["sigma"] = scoring.observed(self._policy, episodes), sigma
        self._search, self._step = search, self._step + 1
        self._policy = self._policy.trained(search.mean, moments)
        return {"samples": int(episodes.length.sum())} | {f"train/{key}": x for key, x in metrics.items()}

    def _on_host(self) -> Search:
        assert isinstance(self._search, Search), "on a device, scoring and applying are one call"
        return self._search

    def _starts(self) -> NDArray[np.int64]:
        return seeds.training_seeds(self._seed, self._step, self._strategy.episodes)

    def model(self) -> Policy:
        return self._policy

    def state(self) -> Arrays:
        return {"step": np.array(self._step), **self._search.arrays()}

    def blocks(self) -> Blocks:
        return {}

    def restore(self, state: Arrays) -> None:
        self._step, self._search = int(state["step"]), self._search.restored(state)
