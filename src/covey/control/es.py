"""Training a policy with any evolution strategy: score the members, then apply the results."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control import scoring
from covey.control.device.generation import CompiledSearch
from covey.control.episodes import Episodes
from covey.control.moments import Moments
from covey.control.player import Contest
from covey.control.policy import Policy
from covey.control.task import ControlTask
from covey.evolution.search import Search
from covey.evolution.strategy import Strategy
from covey.recipe.settings import Recipe
from covey.run.diagnostics import members_failed
from covey.run.protocols import Arrays, Blocks, Check, Row, divided

_ROUNDS = 4  # shares for each worker, so that one with long episodes takes fewer
_ROBOT_BATCH = 16  # in a smaller one, the Python between two physics steps would show


class EsTrainer:
    checks: Mapping[Check, int] = {scoring.flat: 1, members_failed: 1}

    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, Strategy)  # the catalog pairs them
        self._strategy, self._seed, self._task, self._policy = recipe.method, recipe.seed, task, policy
        self._shift = self._strategy.shift_for(task.survival_bonus)
        fitted = self._strategy.fitted(policy.weights.size, policy.network.matrices)
        self._search: Search | CompiledSearch = (
            CompiledSearch(fitted, policy, recipe.seed, task.device, self._shift)
            if task.device and not recipe.compute.ray
            else Search(fitted, policy.weights, recipe.seed)
        )
        self._step = 0
        self._contests: dict[int, Contest] = {}  # by their number of members
        self.news: tuple[NDArray[Any], Moments] | None = None

    def step(self) -> Row:
        if isinstance(self._search, CompiledSearch):
            return self._commit(*self._search.stepped(self._policy, self._starts()))
        return self.apply(self.score(range(self._strategy.population)))

    def shares(self, workers: int) -> list[range]:
        strategy, task = self._strategy, self._task
        if task.device:  # each size of share is compiled, and a device wants a large one
            return divided(strategy.population, workers)
        each = strategy.episodes_per_step / workers
        rounds = min(max(int(each / (_ROBOT_BATCH if task.description.threaded else 1)), 1), _ROUNDS)
        return divided(strategy.population, workers * max(rounds, math.ceil(each / task.pool.at_once)))

    def score(self, members: range) -> Episodes:
        search, starts, observe = self._on_host(), self._starts(), self._policy.architecture.normalize
        if self._task.device:
            if len(members) not in self._contests:
                contest = self._task.contest(self._policy, len(members), len(starts), observe)
                self._contests[len(members)] = contest
            return self._contests[len(members)](self._policy, search.members(np.array(members)), starts)
        players = np.repeat(members, len(starts))
        return self._task.play(
            self._policy, np.tile(starts, len(members)), lambda rows: search.members(players[rows]), observe
        )

    def apply(self, *scores: Episodes) -> Row:
        search, episodes = self._on_host(), Episodes.joined(scores)
        fitness = scoring.fitness(episodes, self._strategy.population, self._shift)
        return self._commit(search.told(fitness), episodes, fitness, search.sigma)

    def follow(self, news: tuple[NDArray[Any], Moments]) -> None:
        self._advance(self._on_host().told(news[0]), news[1])

    def adopt(self, model: Policy) -> None:
        self._policy = self._policy.trained(model.weights, model.moments)

    def checksum(self) -> int:
        total = 0
        for array in (self._policy.weights, *self._policy.moments, *self.state().values()):
            total = zlib.crc32(np.ascontiguousarray(array).tobytes(), total)
        return total

    def _commit(
        self, search: Search | CompiledSearch, episodes: Episodes, fitness: NDArray[Any], sigma: float
    ) -> Row:
        metrics = scoring.report(episodes, fitness, self._task.description.parts, self._step)
        scoring.check_finite(search.mean, self._step)
        moments, metrics["sigma"] = scoring.observed(self._policy, episodes), sigma
        self._advance(search, moments)
        self.news = fitness, moments
        return {"samples": int(episodes.length.sum())} | {f"train/{key}": x for key, x in metrics.items()}

    def _advance(self, search: Search | CompiledSearch, moments: Moments) -> None:
        self._search, self._step = search, self._step + 1
        self._policy = self._policy.trained(search.mean, moments)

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
