"""Training a language model with ES, in any search space: score the members, then apply the results."""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from covey.errors import RunError
from covey.fitness import agreement
from covey.llm.engine.protocol import Members
from covey.llm.language_model import LanguageModel
from covey.llm.model.causal_lm import CausalLM
from covey.llm.rollout.episodes import Episode
from covey.llm.rollout.metrics import diversity, summarise
from covey.llm.rollout.runner import LanguageTask
from covey.llm.search.spaces import Draws, SearchSpace
from covey.llm.settings.es import LanguageEs
from covey.llm.trainers.fitness_shaping import comparable, mean_rewards, shaped
from covey.recipe.settings import Recipe
from covey.run import sigma_search
from covey.run.diagnostics import language
from covey.run.protocols import Arrays, Blocks, Play, Row

_PATIENCE = 5  # steps in a row whose rewards are all None
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}

Replies = tuple[int, list[Episode]]  # a problem's place in the step, and every member's episode of it


class LanguageEsTrainer:
    checks = language.MODEL | language.ES

    def __init__(
        self, recipe: Recipe, task: LanguageTask, model: LanguageModel, space: SearchSpace | None = None
    ) -> None:
        assert isinstance(recipe.method, LanguageEs)  # the catalog pairs them
        self._asked = self._method = recipe.method  # before and after any probe
        self._seed, self._task = recipe.seed, task
        self._space = space or self._space_of(model)
        self._step = 0
        self.last_update: Draws | float = []  # an update, or the probe's sigma
        self._unscored = 0  # steps in a row
        self._together = 1
        if size := self._space.member_bytes:
            limits = task.engine.limits
            self._together = max(min(self._method.population, limits.rows, task.spare // 2 // size), 1)
            limits.memory = task.spare - self._together * size

    @staticmethod
    def bytes(method: LanguageEs, outline: CausalLM) -> int:
        return int(method.space_class().bytes(method, outline))

    def step(self) -> Row:
        started, before = time.perf_counter(), self._task.inference_seconds
        row = self.apply(self.score(range(self._method.population)))
        inference = self._task.inference_seconds - before
        return row | {"train/inference": inference / (time.perf_counter() - started)}

    def partition(self, workers: int) -> list[range]:
        """The batches that one process would make, or smaller ones if those would leave a worker idle."""
        population = self._method.population
        size = min(self._together, math.ceil(population / workers))
        return [range(start, min(start + size, population)) for start in range(0, population, size)]

    def score(self, members: range, trial: float | None = None) -> list[Episode]:
        problems = self._task.training(self._step, self._method.prompts)
        episodes, seed = [], f"training {self._seed} {self._step}"
        for start in range(0, len(members), self._together):
            some = members[start : start + self._together]
            episodes += self._task.play(
                self.members(some, trial), len(some), problems, self._method.temperature, seed
            )
        return [episode.brief() for episode in episodes]

    def graded(
        self,
        scores: Sequence[Sequence[Episode]],
        grade: Callable[[list[Replies]], list[list[Episode]]] | None = None,
    ) -> list[Episode]:
        """All the members' episodes, in order, with their whole rewards. `grade` may share out the work.

        A reward may compare the replies to a problem, so it waits until every batch and worker has answered.
        """
        episodes, count = list(chain(*scores)), self._method.prompts
        if all(episode.pending is None for episode in episodes):
            return episodes
        groups = [(number, episodes[number::count]) for number in range(count)]
        return list(chain(*zip(*(grade(groups) if grade else map(self.grade, groups)), strict=True)))

    def grade(self, replies: Replies) -> list[Episode]:
        number, group = replies
        return self._task.graded(self._task.training(self._step, self._method.prompts)[number], group)

    def probe(self, play: Play | None = None) -> Row:
        method = self._method
        members = range(sigma_search.members(method.population))

        def rung(sigma: float) -> sigma_search.SigmaTrial:
            parts = play(members, sigma) if play else [self.score(members, sigma)]
            episodes = comparable(self.graded(parts), method.prompts)
            rewards = _rewards(episodes, len(members))
            fitness = mean_rewards(rewards) if rewards.size else np.full(len(members), np.nan)
            scatter = diversity(episodes, method.prompts)["scatter"]
            scattered = language.is_scattered(scatter, sigma, self._space.needs == "codes")
            samples = sum(one.length for one in episodes)
            floor = float(np.nanmin(rewards)) if rewards.size else 0.0
            return sigma_search.SigmaTrial.of(sigma, fitness, fitness, scattered, samples)._replace(
                floor=floor
            )

        # A model that bears some noise once does not bear it step after step, so keep under that.
        count = sigma_search.STEPS * method.population // len(members)
        # Rewards that take few values can make two rungs score the same by chance, so that ends nothing.
        rungs, self.last_update = sigma_search.search_sigma(
            rung, method.sigma, count, margin=0.5, stop_early=False
        )
        self.replay_update(self.last_update)
        return sigma_search.row(rungs, self._method)

    def apply(self, *scores: Sequence[Episode]) -> Row:
        method = self._method
        episodes = comparable(self.graded(scores), method.prompts)
        rewards = _rewards(episodes, method.population)
        unscored = 0 if rewards.size else self._unscored + 1
        # A reward may give None for rows that are not its own, and a step may draw only those.
        patient = all(episode.omitted for episode in episodes) and (self._step or self._task.scored)
        if unscored >= (_PATIENCE if patient else 1):
            raise RunError(
                f"At step {self._step + 1} every member failed, or earned None or NaN. Check the reward; if "
                'the model\'s own output is NaN, lower method.sigma or use model.dtype = "float32".'
            )
        weights = shaped(rewards, method.shaping) if rewards.size else np.zeros(method.population)
        fitness = [float(np.nanmean(own)) for own in rewards if not np.isnan(own).all()]
        lr = float(method.lr_schedule.at(method.lr, np.float64(self._step)))
        metrics = summarise(episodes, by_turn=False) | diversity(episodes, method.prompts)
        metrics |= {
            "max": max(fitness, default=None),
            "std": float(np.std(fitness)) if fitness else None,
            "flat": int(bool(fitness) and not weights.any()),
            "sigma": self._sigma(),
            "lr": lr,
            "agreement": agreement(rewards),
        }
        factors = lr / method.population * (weights[::2] - weights[1::2] if method.mirrored else weights)
        draws = [(direction, factor) for direction, factor in enumerate(factors.tolist()) if factor]
        metrics["stride"] = math.hypot(*factors) / self._sigma() if draws and self._sigma() else None
        metrics |= self.replay_update(draws) or {}
        self.last_update, self._unscored = draws, unscored
        samples = sum(episode.length for episode in episodes)
        return {"samples": samples} | {f"train/{key}": x for key, x in metrics.items()}

    def replay_update(self, news: Draws | float) -> Row | None:
        if not isinstance(news, Sequence):
            self._method = self._asked.at_sigma(news)
            return None
        metrics = self._space.move(self._step, news, self._sigma()) if news else None
        self._step += 1
        return metrics

    def load_model(self, model: LanguageModel) -> None:
        self._space = self._space_of(model)

    def checksum(self) -> int:
        """Of each tensor's bits, summed where it lies, so that nothing is copied from a GPU."""
        model = self._space.model
        tensors = [model.weights[name] for name in sorted(model.weights)]
        tensors += [x for pair in model.adapter.factors.values() for x in pair] if model.adapter else []
        sums = [x.view(_BITS[x.element_size()]).sum(dtype=torch.int32) for x in tensors]
        return zlib.crc32(torch.stack(sums).cpu().numpy().tobytes() if sums else b"", self._step)

    def model(self) -> LanguageModel:
        return self._space.model

    def state(self) -> Arrays:
        chosen = {"sigma": np.array(self._method.sigma)} if self._method is not self._asked else {}
        return {"step": np.array(self._step)} | chosen | self._space.state()

    def blocks(self) -> Blocks:
        return {}

    def restore(self, state: Arrays) -> None:
        if "sigma" in state:
            self.replay_update(float(state["sigma"]))
        self._step = int(state["step"])
        self._space.restore(state)

    def members(self, numbers: Sequence[int], sigma: float | None = None) -> Members:
        """Some of this step's members, as many as can share a batch. They hold until the next call."""
        draws = [(n // 2, (-1.0) ** n) if self._method.mirrored else (n, 1.0) for n in numbers]
        return self._space.members(self._step, draws, sigma or self._sigma())

    def _space_of(self, model: LanguageModel) -> SearchSpace:
        space: SearchSpace = self._method.space_class()(
            self._method, self._task.engine.network, model, self._seed
        )
        return space

    def _sigma(self) -> float:
        return float(self._method.sigma_schedule.at(self._method.sigma, np.float64(self._step)))


def _rewards(episodes: Sequence[Episode], members: int) -> NDArray[np.float64]:
    rewards = np.array([episode.reward for episode in episodes]).reshape(members, -1)
    return rewards[:, ~np.isnan(rewards).all(axis=0)]  # a problem that scores no one ranks no one
