"""Training a policy with any evolution strategy: score the members, then apply the results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control.device.generation import CompiledSearch
from covey.control.episodes import Episodes
from covey.control.policy import Policy
from covey.control.task import ControlTask
from covey.errors import RunError
from covey.evolution.search import Search
from covey.evolution.strategy import Strategy
from covey.fitness import is_flat
from covey.recipe.settings import Recipe
from covey.run.diagnostics import members_failed
from covey.run.protocols import Arrays, Blocks, Check, Row


def _fitness(rewards: NDArray[np.float64], lengths: NDArray[np.float64], shift: float) -> NDArray[np.float64]:
    """Shifted rewards, with differences no larger than the rounding of their sums made into ties.

    A shift can cancel a reward and leave only that rounding, which a strategy would take for a signal.
    """
    fitness = rewards - shift * lengths
    rounding = np.finfo(float).eps * lengths * np.maximum(abs(rewards), abs(shift * lengths))
    order = np.argsort(fitness)
    ranked, rounding = fitness[order], rounding[order]
    tied = np.append(False, np.diff(ranked) <= rounding[1:] + rounding[:-1])
    fitness[order] = ranked[~tied][np.cumsum(~tied) - 1]
    return fitness


def _flat(row: Row) -> str | None:
    if not row["train/flat"]:
        return None
    return (
        f"At step {row['step']} every member had the same fitness (mean reward {row['train/reward']:.6g}), "
        "so the weights did not move. If that is not the task's best, members act too much alike or the "
        "reward ignores them: try a larger method.sigma or a denser reward, or method.shift = 0 if the "
        "reward is only for surviving."
    )


class EsTrainer:
    checks: Mapping[Check, int] = {_flat: 1, members_failed: 1}

    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, Strategy)  # the catalog pairs them
        self._strategy, self._seed, self._task, self._policy = recipe.method, recipe.seed, task, policy
        self._shift = task.survival_bonus if self._strategy.shift == "auto" else self._strategy.shift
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
        fitness = _fitness(self._by_member(episodes.reward), self._by_member(episodes.length), self._shift)
        return self._commit(search.told(fitness), episodes, fitness, search.sigma)

    def _commit(
        self, search: Search | CompiledSearch, episodes: Episodes, fitness: NDArray[Any], sigma: float
    ) -> Row:
        rewards = self._by_member(episodes.reward)
        if np.isnan(rewards).all():
            raise RunError(
                f"At step {self._step + 1} every member failed, or met a reward or observation that is NaN "
                "or infinite. Check the environment; if large actions upset it, lower method.sigma."
            )
        if not np.isfinite(search.mean).all():
            raise RunError(
                f"At step {self._step + 1} the weights overflowed. Lower method.lr or method.sigma."
            )
        moments, whole = self._policy.moments, episodes.whole
        if self._policy.architecture.normalize:
            moments = moments.merged(episodes.length[whole], episodes.mean[whole], episodes.m2[whole])
        metrics = episodes.summary(self._task.description.parts) | {
            "max": float(np.nanmax(rewards)),
            "std": float(np.nanstd(rewards)),
            "flat": int(is_flat(fitness)),
            "sigma": sigma,
        }
        self._search, self._step = search, self._step + 1
        self._policy = self._policy.trained(search.mean, moments)
        return {"samples": int(episodes.length.sum())} | {f"train/{key}": x for key, x in metrics.items()}

    def _on_host(self) -> Search:
        assert isinstance(self._search, Search), "on a device, scoring and applying are one call"
        return self._search

    def _starts(self) -> NDArray[np.int64]:
        return seeds.training_seeds(self._seed, self._step, self._strategy.episodes)

    def _by_member(self, values: NDArray[Any]) -> NDArray[np.float64]:
        means: NDArray[np.float64] = values.reshape(self._strategy.population, -1).mean(axis=1)
        return means

    def model(self) -> Policy:
        return self._policy

    def state(self) -> Arrays:
        return {"step": np.array(self._step), **self._search.arrays()}

    def blocks(self) -> Blocks:
        return {}

    def restore(self, state: Arrays) -> None:
        self._step, self._search = int(state["step"]), self._search.restored(state)
