"""Trains a policy with any evolution strategy: score the members, reduce their results, and update."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey.control.es import scoring
from covey.control.es.compiled_step import CompiledParts, CompiledSearch
from covey.control.es.replicas import checksum, partition
from covey.control.es.results import ControlResult
from covey.control.policy.heads import Continuous
from covey.control.policy.mlp import Mlp
from covey.control.policy.normalizer import Moments
from covey.control.policy.policy import Policy
from covey.control.rollout.backend import PopulationEvaluator
from covey.control.rollout.types import Episodes
from covey.control.task import ControlTask
from covey.errors import RunError
from covey.evolution.cma import Cma
from covey.evolution.search import Search
from covey.evolution.separable import Separable
from covey.evolution.strategy import Scheduled, Strategy, most_sigma, with_sigma_growth
from covey.fitness import agreement
from covey.recipe.settings import Recipe
from covey.run import sigma_search
from covey.run.diagnostics import control_es
from covey.run.diagnostics.monitor import EARLY_STEPS
from covey.run.protocols import Arrays, Distributable, Reduction, Row, SigmaChoice
from covey.system import timing

_REACH = 0.2  # in the sigma search, a member whose actions move further is no longer near the policy
_OPEN_GROWTH = 5000  # sigma may grow this much where raw observations or unbounded actions need large weights
_LIMITED = (Cma, Separable)  # the strategies that adapt sigma, and keep it under `most_sigma` themselves


class ControlTrial(NamedTuple):
    sigma: float
    moments: Moments


class ControlUpdate(NamedTuple):
    fitness: NDArray[np.float64]
    moments: Moments  # the normaliser after the step
    sigma: float  # with which the members were drawn


class ControlEsTrainer(Distributable[Policy, ControlResult, ControlUpdate, ControlTrial]):
    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, Strategy)  # the catalog pairs them
        self._recipe, self._task, self._policy = recipe, task, policy
        head, strategy = policy.head, recipe.method
        if not policy.architecture.normalize or (isinstance(head, Continuous) and not head.bounded.all()):
            strategy = with_sigma_growth(strategy, _OPEN_GROWTH)
        self._configured = self._strategy = strategy  # the sigma search replaces only `_strategy`
        self._shift = self._strategy.shift_for(task.survival_bonus)
        linear = isinstance(policy.network, Mlp) and not policy.architecture.hidden
        self.checks = control_es.of_es(
            blank=not recipe.model.init,
            # From weights of zero, no scale of the noise changes which output of a linear policy is largest.
            scaleless=linear and not (isinstance(head, Continuous) or recipe.model.init),
            shift=self._shift,
            most_sigma=(lambda: most_sigma(self._strategy)) if isinstance(strategy, _LIMITED) else None,
        )
        self._search = self._new_search()
        self._step = 0
        self._parts: CompiledParts | None = None
        self._evaluators: dict[int, PopulationEvaluator] = {}  # by their number of members
        self.last_update: ControlUpdate | SigmaChoice | None = None

    def step(self) -> Row:
        if isinstance(self._search, CompiledSearch):
            search, episodes, fitness, sigma = self._search.stepped(self._policy, self._starts())
            reduction = self._reduce(episodes, fitness, sigma, episodes.merged_into)
            return reduction.metrics | self._advance(search, reduction.update)
        reduction = self.reduce(self.score(range(self._strategy.population)))
        return reduction.metrics | self.update(reduction.update)

    def partition(self, workers: int) -> list[range]:
        cores = self._recipe.compute.worker_cores
        return partition(self._task, self._strategy.population, self._strategy.episodes, workers, cores)

    @timing.part("episodes")
    def score(self, members: range, trial: ControlTrial | None = None) -> ControlResult:
        search, starts, observe = self._on_host(), self._starts(), self._policy.architecture.normalize
        observe = observe or (trial is not None and isinstance(self._policy.network, Mlp))
        policy = self._policy.trained(self._policy.weights, trial.moments) if trial else self._policy

        def weights(ids: NDArray[np.int64]) -> NDArray[np.float32]:
            drawn, mean = search.members(ids), policy.weights
            return mean + (drawn - mean) * np.float32(trial.sigma / self._strategy.sigma) if trial else drawn

        if self._task.device and not trial:
            self._parts = self._parts or CompiledParts(self._fitted(), policy, self._task.device)
            episodes = self._parts.play(search, policy, starts, members)
        elif self._task.device:
            if (size := len(members)) not in self._evaluators:
                self._evaluators[size] = self._task.population_evaluator(policy, size, len(starts), observe)
            episodes = self._evaluators[size](policy, weights(np.array(members)), starts)
        else:
            ids, starts = np.repeat(members, len(starts)), np.tile(starts, len(members))
            episodes = self._task.play(policy, starts, lambda rows: weights(ids[rows]), observe)
        return ControlResult.of(members, episodes)

    def reduce(self, result: ControlResult) -> Reduction[ControlUpdate]:
        fitness = scoring.fitness(result.episodes, self._strategy.population, self._shift)
        return self._reduce(result.episodes, fitness, self._on_host().sigma, result.merged_into)

    def update(self, update: ControlUpdate | SigmaChoice) -> Row:
        if isinstance(update, SigmaChoice):
            self._strategy = self._configured.at_sigma(update.sigma)
            self._search, self.last_update = self._new_search(), update
            self._evaluators, self._parts = {}, None
            return {}
        return self._advance(self._on_host().told(update.fitness), update)

    def probe(self, score: Callable[[range, ControlTrial], ControlResult] | None = None) -> Row:
        strategy, policy, warm_up, score = self._strategy, self._policy, 0, score or self.score
        members = range(sigma_search.members(strategy.population))
        count = sigma_search.STEPS * strategy.population // len(members)

        def try_sigma(sigma: float) -> sigma_search.SigmaTrial:
            episodes = score(members, ControlTrial(sigma, policy.moments)).episodes
            fitness = scoring.fitness(episodes, len(members), self._shift)
            saturated = (scoring.reach(policy, sigma) or 0) > _REACH
            rewards = scoring.by_member(episodes.reward, len(members))
            return sigma_search.SigmaTrial.of(sigma, rewards, fitness, saturated, int(episodes.length.sum()))

        if not policy.moments.seen and (policy.architecture.normalize or isinstance(policy.network, Mlp)):
            # What sigma does depends on the observations, and from step 2 on a normaliser rescales them.
            first = score(members, ControlTrial(strategy.sigma, policy.moments))
            policy = policy.trained(policy.weights, first.merged_into(policy.moments))
            count, warm_up = count - 1, int(first.episodes.length.sum())
        # Where the reach is unknown, only lost reward can show that sigma is too large.
        blank = not self._recipe.model.init and scoring.reach(policy, strategy.sigma) is not None
        trials, sigma = sigma_search.search_sigma(try_sigma, strategy.sigma, count, blank=blank)
        self.update(SigmaChoice(sigma))
        return sigma_search.row(trials, self._strategy, warm_up)

    def load_model(self, model: Policy) -> None:
        self._policy = self._policy.trained(model.weights, model.moments)

    def checksum(self) -> int:
        return checksum(self._policy, self.state())

    def _reduce(
        self,
        episodes: Episodes,
        fitness: NDArray[np.float64],
        sigma: float,
        with_observations: Callable[[Moments], Moments],
    ) -> Reduction[ControlUpdate]:
        strategy, moments = self._strategy, self._policy.moments
        metrics = scoring.report(episodes, fitness, self._task.description.parts, self._step)
        metrics["sigma"] = sigma
        # Diagnostics would slow the quickest tasks, so only the early steps have them.
        if self._step < EARLY_STEPS:
            rewards = (episodes.reward - self._shift * episodes.length).reshape(strategy.population, -1)
            if (correlation := agreement(rewards)) is not None:
                metrics["agreement"] = correlation
        if self._policy.architecture.normalize and not scoring.is_frozen(strategy, self._step):
            moments = with_observations(moments)
        row = {"samples": int(episodes.length.sum())} | {f"train/{key}": x for key, x in metrics.items()}
        return Reduction(ControlUpdate(fitness, moments, sigma), row)

    def _advance(self, search: Search | CompiledSearch, update: ControlUpdate) -> Row:
        """Move to the search's next state, and return the diagnostics of that move."""
        scoring.check_finite(search.mean, self._step)
        self._check_sigma(update.sigma)
        before, sigma, row = self._policy.weights, update.sigma, {}
        self._search, self._step, self.last_update = search, self._step + 1, update
        policy = self._policy = self._policy.trained(search.mean, update.moments)
        if self._step <= EARLY_STEPS and sigma and hasattr(self._strategy, "lr"):
            row["train/stride"] = math.sqrt(np.square(policy.weights - before, dtype=float).mean()) / sigma
        if self._step == 1:
            reach = scoring.reach(policy.trained(before, policy.moments), sigma)
            if reach is not None:
                row["train/reach"] = reach
        return row

    def _check_sigma(self, sigma: float) -> None:
        """Covey cannot limit the sigma of the user's own strategy, so it stops one that has run away."""
        strategy = self._strategy
        if sigma > 100 * most_sigma(strategy) and not isinstance(strategy, (*_LIMITED, Scheduled)):
            raise RunError(
                f"At step {self._step + 1} sigma has run away, from {strategy.sigma:.3g} to {sigma:.3g}. "
                f"Limit it in {type(strategy).__name__}.update, or raise method.sigma if the weights must be "
                "that large."
            )

    def _new_search(self) -> Search | CompiledSearch:
        policy, recipe, device = self._policy, self._recipe, self._task.device
        fitted = self._fitted()
        # Over Ray the update stays on the host, where every replica rounds as the driver does.
        if device and not (recipe.compute.ray or self._strategy.probed):
            return CompiledSearch(fitted, policy, recipe.seed, device, self._shift)
        return Search(fitted, policy.weights, recipe.seed)

    def _fitted(self) -> Strategy:
        return self._strategy.fitted(self._policy.weights.size, self._policy.network.matrices)

    def _on_host(self) -> Search:
        assert isinstance(self._search, Search), "on a device, scoring and updating are one call"
        return self._search

    def _starts(self) -> NDArray[np.int64]:
        return self._task.training_seeds(self._step, self._strategy.episodes)

    def model(self) -> Policy:
        return self._policy

    def state(self) -> Arrays:
        chosen = {"sigma": np.array(self._strategy.sigma)} if self._strategy is not self._configured else {}
        return {"step": np.array(self._step), **chosen, **self._search.arrays()}

    def restore(self, state: Arrays) -> None:
        if "sigma" in state and self._strategy.probed:
            self.update(SigmaChoice(float(state["sigma"])))
        self._step, self._search = int(state["step"]), self._search.restored(state)
