"""Trains a language model with ES in any search space: score the members, reduce, and update."""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, Self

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
from covey.llm.rollout.runner import LanguageTask, Sampling
from covey.llm.search.registry import space_class
from covey.llm.search.spaces import LoraSpace, SearchSpace
from covey.llm.settings.es import LanguageEs
from covey.llm.trainers import first_reward
from covey.llm.trainers.fitness_shaping import comparable, mean_rewards, shaped
from covey.recipe.settings import Recipe
from covey.run import sigma_search
from covey.run.diagnostics import language
from covey.run.protocols import Arrays, Distributable, Reduction, Row, SigmaChoice

_PATIENCE = 5  # the run stops after this many steps in a row whose rewards are all None
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class LanguageResult(NamedTuple):
    """Keeps each reply's tokens, because group rewards and the diversity metrics compare all members'."""

    members: range
    episodes: list[Episode]  # member by member
    extra: object = None  # for a subclass; that of the first member's part is kept

    def merge(self, following: Self) -> Self:
        members = range(self.members.start, following.members.stop)
        return type(self)(members, self.episodes + following.episodes, self.extra)


class LanguageUpdate(NamedTuple):
    fitness: NDArray[np.float64]  # after shaping
    unscored: int  # how many steps in a row have had no reward, including this one
    extra: object = None  # for a subclass


class ProblemGroup(NamedTuple):
    problem: int  # its index among the step's problems
    episodes: list[Episode]  # one for each member


class LanguageEsTrainer(Distributable[LanguageModel, LanguageResult, LanguageUpdate, float]):
    own_checks = language.MODEL | language.ES

    def __init__(
        self, recipe: Recipe, task: LanguageTask, model: LanguageModel, space: SearchSpace | None = None
    ) -> None:
        assert isinstance(recipe.method, LanguageEs)  # the catalog pairs them
        self._configured = self._method = recipe.method  # the sigma search replaces only `_method`
        self._seed, self._task, self._on_vllm = recipe.seed, task, recipe.compute.engine == "vllm"
        self._space = space or self._space_of(model)
        self.checks = self.own_checks | first_reward.checks(recipe, task)
        self._step = 0
        self.last_update: LanguageUpdate | SigmaChoice | None = None
        self._unscored = 0
        self._share_memory(self._member_bytes())

    @staticmethod
    def bytes(method: LanguageEs, outline: CausalLM) -> int:
        return space_class(method).bytes(method, outline)

    def step(self) -> Row:
        started, before = time.perf_counter(), self._task.inference_seconds
        reduction = self.reduce(self.score(range(self._method.population)))
        row = reduction.metrics | self.update(reduction.update)
        inference = self._task.inference_seconds - before
        return row | {"train/inference": inference / (time.perf_counter() - started)}

    def partition(self, workers: int) -> list[range]:
        """Return the batches of a single process, or smaller ones if those would leave a worker idle."""
        population = self._method.population
        size = min(self._batch_members, math.ceil(population / workers))
        return [range(start, min(start + size, population)) for start in range(0, population, size)]

    def score(self, members: range, trial: float | None = None) -> LanguageResult:
        problems = self._task.training(self._step, self._method.prompts)
        episodes, seed = [], f"training {self._seed} {self._step}"
        for start in range(0, len(members), self._batch_members):
            batch = members[start : start + self._batch_members]
            episodes += self._task.play(
                self.members(batch, trial),
                len(batch),
                problems,
                Sampling(self._method.temperature, self._method.top_p),
                seed,
                self._method.early_stop,
            )
        return LanguageResult(members, [episode.brief() for episode in episodes])

    def graded(
        self, result: LanguageResult, grade: Callable[[list[ProblemGroup]], list[ProblemGroup]] | None = None
    ) -> LanguageResult:
        """Add the group rewards. They compare the replies to a problem, so `result` must cover everyone."""
        episodes, count = result.episodes, self._method.prompts
        if all(episode.pending is None for episode in episodes):
            return result
        groups = [ProblemGroup(number, episodes[number::count]) for number in range(count)]
        by_problem = [group.episodes for group in (grade or self.grade)(groups)]
        return result._replace(episodes=list(chain(*zip(*by_problem, strict=True))))

    def grade(self, groups: list[ProblemGroup]) -> list[ProblemGroup]:
        problems, (numbers, episodes) = (
            self._task.training(self._step, self._method.prompts),
            zip(*groups, strict=True),
        )
        graded = self._task.graded([problems[number] for number in numbers], episodes, self._step)
        return [*map(ProblemGroup, numbers, graded)]

    def probe(self, score: Callable[[range, float], LanguageResult] | None = None) -> Row:
        method, score = self._method, score or self.score
        members = range(sigma_search.members(method.population))

        def try_sigma(sigma: float) -> sigma_search.SigmaTrial:
            episodes = comparable(self.graded(score(members, sigma)).episodes, method.prompts)
            rewards = _rewards(episodes, len(members))
            fitness = mean_rewards(rewards) if rewards.size else np.full(len(members), np.nan)
            scatter = diversity(episodes, method.prompts)["scatter"]
            scattered = language.is_scattered(scatter, sigma, self._space.needs == "codes")
            samples = sum(one.length for one in episodes)
            floor = float(np.nanmin(rewards)) if rewards.size else 0.0
            trial = sigma_search.SigmaTrial.of(sigma, fitness, fitness, scattered, samples)
            return trial._replace(floor=floor)

        count = sigma_search.STEPS * method.population // len(members)
        # A model that tolerates some noise once does not tolerate it step after step, hence the margin.
        # Rewards that take few values can make two trials tie by chance, so a tie does not end the search.
        trials, sigma = sigma_search.search_sigma(
            try_sigma, method.sigma, count, margin=0.5, stop_early=False
        )
        self.update(SigmaChoice(sigma))
        return sigma_search.row(trials, self._method)

    def reduce(self, result: LanguageResult) -> Reduction[LanguageUpdate]:
        method = self._method
        episodes = comparable(self.graded(result).episodes, method.prompts)
        rewards = _rewards(episodes, method.population)
        unscored = 0 if rewards.size else self._unscored + 1
        # A reward may give None for rows that are not its own, and a step may draw only those.
        patient = all(episode.omitted for episode in episodes) and (self._step or self._task.scored)
        if unscored >= (_PATIENCE if patient else 1):
            raise RunError(
                f"At step {self._step + 1} every member failed, or earned None or NaN. Check the reward; if "
                f"the model's own output is NaN, lower method.{'relative_' * method.is_relative}sigma or use "
                'model.dtype = "float32".'
            )
        fitness = shaped(rewards, method.shaping) if rewards.size else np.zeros(method.population)
        means = [float(np.nanmean(own)) for own in rewards if not np.isnan(own).all()]
        metrics = summarise(episodes, by_turn=False) | diversity(episodes, method.prompts)
        metrics |= {
            "max": max(means, default=None),
            "std": float(np.std(means)) if means else None,
            "flat": int(bool(means) and not fitness.any()),
            "sigma": self._sigma(),
            "lr": self._lr(),
            "agreement": agreement(rewards),
        }
        samples = sum(episode.length for episode in episodes)
        row = {"samples": samples} | {f"train/{key}": x for key, x in metrics.items()}
        return Reduction(LanguageUpdate(fitness, unscored), row)

    def update(self, update: LanguageUpdate | SigmaChoice) -> Row:
        if isinstance(update, SigmaChoice):
            self._method, self.last_update = self._configured.at_sigma(update.sigma), update
            return {}
        metrics = self._move(update)
        self._step, self._unscored, self.last_update = self._step + 1, update.unscored, update
        return {f"train/{key}": x for key, x in metrics.items()}

    def load_model(self, model: LanguageModel) -> None:
        del self._space  # or a GPU would have to hold both
        self._space = self._space_of(model)

    def checksum(self) -> int:
        """Sum each tensor's bits on its own device, so that no weights are copied from a GPU."""
        model = self._space.model
        tensors = [model.weights[name] for name in sorted(model.weights)]
        tensors += [x for pair in model.adapter.factors.values() for x in pair] if model.adapter else []
        sums = [x.view(_BITS[x.element_size()]).sum(dtype=torch.int32) for x in tensors]
        return zlib.crc32(torch.stack(sums).cpu().numpy().tobytes() if sums else b"", self._step)

    def model(self) -> LanguageModel:
        return self._space.model

    def state(self) -> Arrays:
        chosen = {"sigma": np.array(self._method.sigma)} if self._method is not self._configured else {}
        return {"step": np.array(self._step)} | chosen | self._space.state()

    def restore(self, state: Arrays) -> None:
        if "sigma" in state:
            self.update(SigmaChoice(float(state["sigma"])))
        self._step = int(state["step"])
        self._space.restore(state)

    def members(self, numbers: Sequence[int], sigma: float | None = None) -> Members:
        """Build members of this step that fit in one batch. They stay valid until the next call."""
        space = self._space
        make = space.seeded if self._on_vllm and isinstance(space, LoraSpace) else space.members
        return make(self._step, [*map(self._direction, numbers)], sigma or self._sigma())

    def _direction(self, member: int) -> tuple[int, float]:
        """Return the index of a member's noise, and its sign."""
        return (member // 2, (-1.0) ** member) if self._method.mirrored else (member, 1.0)

    def _move(self, update: LanguageUpdate) -> Row:
        method, sigma, fitness = self._method, self._sigma(), update.fitness
        by_direction = fitness[::2] - fitness[1::2] if method.mirrored else fitness
        factors = self._lr() / method.population * by_direction
        draws = [(direction, factor) for direction, factor in enumerate(factors.tolist()) if factor]
        metrics = {"stride": math.hypot(*factors) / sigma if draws and sigma else None}
        if draws:
            metrics |= self._space.move(self._step, draws, sigma) or {}
        return metrics

    def _member_bytes(self) -> int | None:
        return self._space.member_bytes

    def _share_memory(self, member_bytes: int | None) -> None:
        """Choose how many members play in one batch, and leave the rest of the memory to the engine."""
        self._batch_members, limits, spare = 1, self._task.engine.limits, self._task.spare
        if member_bytes:
            self._batch_members = max(
                min(self._method.population, limits.rows, spare // 2 // member_bytes), 1
            )
            limits.memory = spare - self._batch_members * member_bytes

    def _space_of(self, model: LanguageModel) -> SearchSpace:
        return space_class(self._method)(self._method, self._task.engine.network, model, self._seed)

    def _sigma(self) -> float:
        return float(self._method.sigma_schedule.at(self._method.sigma, np.float64(self._step)))

    def _lr(self) -> float:
        return float(self._method.lr_schedule.at(self._method.lr, np.float64(self._step)))


def _rewards(episodes: Sequence[Episode], members: int) -> NDArray[np.float64]:
    rewards = np.array([episode.reward for episode in episodes]).reshape(members, -1)
    return rewards[:, ~np.isnan(rewards).all(axis=0)]  # without the problems on which every member failed
