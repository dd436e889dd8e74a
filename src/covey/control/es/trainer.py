"""Training a policy with any evolution strategy: score the members, then apply the results."""

import itertools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control.es import scoring
from covey.control.es.compiled_step import CompiledSearch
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
from covey.run.diagnostics.monitor import OPENING
from covey.run.protocols import Arrays, Blocks, Play, Row, divided
from covey.system import timing

_REACH = 0.2  # for the probe; further than this, a member is another policy and no neighbour
_ROUNDS = 4  # shares for each worker, so that one with long episodes takes fewer
_ROBOT_BATCH = 16  # in a smaller one, the Python between two physics steps would show
_OPEN_GROWTH = 5000  # of sigma, where raw observations or unbounded actions may need weights of any size
_LIMITED = (Cma, Separable)  # the strategies that adapt sigma, and keep it under `most_sigma` themselves


class Trial(NamedTuple):
    sigma: float
    moments: Moments


class ControlEsTrainer:
    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, Strategy)  # the catalog pairs them
        self._recipe, self._task, self._policy = recipe, task, policy
        head, strategy = policy.head, recipe.method
        if not policy.architecture.normalize or (isinstance(head, Continuous) and not head.bounded.all()):
            strategy = with_sigma_growth(strategy, _OPEN_GROWTH)
        self._asked = self._strategy = strategy  # before and after any probe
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
        self._contests: dict[int, PopulationEvaluator] = {}  # by their number of members
        self.last_update: tuple[NDArray[Any], Moments] | float | None = (
            None  # an update, or the probe's sigma
        )

    def step(self) -> Row:
        if isinstance(self._search, CompiledSearch):
            return self._commit(*self._search.stepped(self._policy, self._starts()))
        return self.apply(self.score(range(self._strategy.population)))

    def partition(self, workers: int) -> list[range]:
        strategy, task = self._strategy, self._task
        if task.device:  # each size of share is compiled, and a device wants a large one
            return divided(strategy.population, workers)
        smallest = workers * (_ROBOT_BATCH if task.description.threaded else 1)
        rounds = min(max(strategy.episodes_per_step // smallest, 1).bit_length(), _ROUNDS)
        # Each round has half of what is left, so that the workers end together.
        ends = [strategy.population - (strategy.population >> done) for done in range(rounds)]
        shares = []
        for members in itertools.starmap(range, itertools.pairwise([*ends, strategy.population])):
            batches = math.ceil(len(members) * strategy.episodes / workers / task.pool.at_once)
            shares += [members[some.start : some.stop] for some in divided(len(members), workers * batches)]
        return shares

    @timing.part("episodes")
    def score(self, members: range, trial: Trial | None = None) -> Episodes:
        search, starts, observe = self._on_host(), self._starts(), self._policy.architecture.normalize
        observe = observe or (trial is not None and isinstance(self._policy.network, Mlp))
        policy = self._policy.trained(self._policy.weights, trial.moments) if trial else self._policy

        def weights(ids: NDArray[np.int64]) -> NDArray[np.float32]:
            drawn, mean = search.members(ids), policy.weights
            return mean + (drawn - mean) * np.float32(trial.sigma / self._strategy.sigma) if trial else drawn

        if self._task.device:
            if len(members) not in self._contests:
                self._contests[len(members)] = self._task.contest(policy, len(members), len(starts), observe)
            return self._contests[len(members)](policy, weights(np.array(members)), starts)
        players = np.repeat(members, len(starts))
        return self._task.play(policy, np.tile(starts, len(members)), lambda x: weights(players[x]), observe)

    def probe(self, play: Play | None = None) -> Row:
        strategy, policy, warm_up = self._strategy, self._policy, 0
        members = range(sigma_search.members(strategy.population))
        count = sigma_search.STEPS * strategy.population // len(members)

        def played(sigma: float) -> Episodes:
            trial = Trial(sigma, policy.moments)
            return Episodes.joined(play(members, trial)) if play else self.score(members, trial)

        def rung(sigma: float) -> sigma_search.SigmaTrial:
            episodes = played(sigma)
            fitness = scoring.fitness(episodes, len(members), self._shift)
            saturated = (scoring.reach(policy, sigma) or 0) > _REACH
            rewards = scoring.by_member(episodes.reward, len(members))
            return sigma_search.SigmaTrial.of(sigma, rewards, fitness, saturated, int(episodes.length.sum()))

        if not policy.moments.seen and (policy.architecture.normalize or isinstance(policy.network, Mlp)):
            # What sigma does depends on the observations, and from step 2 on a normaliser rescales them.
            first = played(strategy.sigma)
            policy = policy.trained(policy.weights, first.merged_into(policy.moments))
            count, warm_up = count - 1, int(first.length.sum())
        # Where the reach is unknown, only lost reward can show that sigma is too large.
        blank = not self._recipe.model.init and scoring.reach(policy, strategy.sigma) is not None
        rungs, self.last_update = sigma_search.search_sigma(rung, strategy.sigma, count, blank=blank)
        self.replay_update(self.last_update)
        return sigma_search.row(rungs, self._strategy, warm_up)

    def apply(self, *scores: Episodes) -> Row:
        search, episodes = self._on_host(), Episodes.joined(scores)
        fitness = scoring.fitness(episodes, self._strategy.population, self._shift)
        return self._commit(search.told(fitness), episodes, fitness, search.sigma)

    def replay_update(self, news: tuple[NDArray[Any], Moments] | float) -> None:
        if isinstance(news, tuple):
            self._advance(self._on_host().told(news[0]), news[1])
        else:
            self._strategy = self._asked.at_sigma(news)
            self._search, self._contests = self._new_search(), {}

    def load_model(self, model: Policy) -> None:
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
        self._check_sigma(sigma)
        resting, metrics["sigma"] = scoring.at_rest(self._strategy, self._step), sigma
        moments = self._policy.moments if resting else scoring.observed(self._policy, episodes)
        before = self._policy.weights
        self._advance(search, moments)
        if self._step <= OPENING:
            metrics |= self._evidence(episodes, before, sigma)
        self.last_update = fitness, moments
        return {"samples": int(episodes.length.sum())} | {f"train/{key}": x for key, x in metrics.items()}

    def _check_sigma(self, sigma: float) -> None:
        """Covey cannot limit the sigma of the user's own strategy, so it stops one that has run away."""
        strategy = self._strategy
        if sigma > 100 * most_sigma(strategy) and not isinstance(strategy, (*_LIMITED, Scheduled)):
            raise RunError(
                f"At step {self._step + 1} sigma has run away, from {strategy.sigma:.3g} to {sigma:.3g}. "
                f"Limit it in {type(strategy).__name__}.update, or raise method.sigma if the weights must be "
                "that large."
            )

    def _evidence(self, episodes: Episodes, before: NDArray[np.float32], sigma: float) -> Row:
        """For the diagnostics. It would slow the quickest tasks, so only the first steps have it."""
        policy, strategy = self._policy, self._strategy
        rewards = (episodes.reward - self._shift * episodes.length).reshape(strategy.population, -1)
        figures = {"agreement": agreement(rewards)}
        if sigma and hasattr(strategy, "lr"):
            figures["stride"] = math.sqrt(np.square(policy.weights - before, dtype=float).mean()) / sigma
        if self._step == 1:
            figures["reach"] = scoring.reach(policy.trained(before, policy.moments), sigma)
        return {name: x for name, x in figures.items() if x is not None}

    def _new_search(self) -> Search | CompiledSearch:
        policy, recipe, device = self._policy, self._recipe, self._task.device
        fitted = self._strategy.fitted(policy.weights.size, policy.network.matrices)
        if device and not (recipe.compute.ray or self._strategy.probed):
            return CompiledSearch(fitted, policy, recipe.seed, device, self._shift)
        return Search(fitted, policy.weights, recipe.seed)

    def _advance(self, search: Search | CompiledSearch, moments: Moments) -> None:
        self._search, self._step = search, self._step + 1
        self._policy = self._policy.trained(search.mean, moments)

    def _on_host(self) -> Search:
        assert isinstance(self._search, Search), "on a device, scoring and applying are one call"
        return self._search

    def _starts(self) -> NDArray[np.int64]:
        return seeds.training_seeds(self._recipe.seed, self._step, self._strategy.episodes)

    def model(self) -> Policy:
        return self._policy

    def state(self) -> Arrays:
        chosen = {"sigma": np.array(self._strategy.sigma)} if self._strategy is not self._asked else {}
        return {"step": np.array(self._step), **chosen, **self._search.arrays()}

    def blocks(self) -> Blocks:
        return {}

    def restore(self, state: Arrays) -> None:
        if "sigma" in state and self._strategy.probed:
            self.replay_update(float(state["sigma"]))
        self._step, self._search = int(state["step"]), self._search.restored(state)
