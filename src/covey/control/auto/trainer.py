"""Trains a policy with `auto-es`.

The update moves toward a weighted mean of the better half of the members, as in CMA-ES but with no
covariance. `course` chooses each step's settings, and `attempts` when to start again. The model is a moving
average of the search's mean, or the policy of an earlier attempt until the new one has caught up.
"""

import logging
import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control.auto import noise
from covey.control.auto.attempts import Attempts, Decision, Standing
from covey.control.auto.course import Course
from covey.control.auto.ranking import Scores
from covey.control.auto.settings import GROUP, HEAT, AutoEs
from covey.control.es import scoring
from covey.control.es.replicas import checksum, partition
from covey.control.es.results import ControlResult
from covey.control.policy.normalizer import Moments
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Cutoff
from covey.control.task import ControlTask
from covey.recipe.settings import Recipe
from covey.run.diagnostics import control_es
from covey.run.protocols import (
    CHECK_SAMPLES,
    NEWS,
    TASK_CHANGED,
    Arrays,
    Distributable,
    Reduction,
    Row,
    SigmaChoice,
)
from covey.run.state import restored, stored
from covey.system import timing

_AVERAGED = 0.02  # the model averages the mean over about this share of the attempt's steps
_CHECK_EPISODES = 16  # the whole episodes that score a policy, always from the same starts
_WARM_UP = Cutoff(91)  # the episodes that first measure the observations

log = logging.getLogger(__name__)


class AutoUpdate(NamedTuple):
    weights: NDArray[np.float64]  # of the members
    moments: Moments  # the normaliser after the step
    decision: Decision


class AutoEsTrainer(Distributable[Policy, ControlResult, AutoUpdate, None]):
    checks = control_es.AUTO

    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, AutoEs)  # the catalog pairs them
        self._method, self._seed, self._task = recipe.method, recipe.seed, task
        self._cores = recipe.compute.worker_cores
        self._attempts = Attempts(recipe.method, not task.device, bool(recipe.model.init))
        if 0 < (recipe.budget.steps or 0) <= self._attempts.heats * HEAT:
            log.warning(
                f"The budget ends before all {self._attempts.heats} starts have had their {HEAT} steps, "
                "so none will go on. Raise budget.steps, or lower method.starts."
            )
        self._scale: NDArray[np.float32] = np.reciprocal(np.sqrt(policy.network.fan_in()))
        self._model = self._averaged = policy
        self._mean, self._step = policy.weights, 0
        self._standing = Standing(self._attempts.course(0))
        self._noise = lru_cache(max(1, 2**24 // (GROUP * policy.weights.size)))(noise.of_group)
        self.last_update: AutoUpdate | SigmaChoice | None = None

    def step(self) -> Row:
        reduction = self.reduce(self.score(range(self._course.attempt.population)))
        return reduction.metrics | self.update(reduction.update)

    def partition(self, workers: int) -> list[range]:
        return partition(self._task, self._course.attempt.population, 1, workers, self._cores)

    @timing.part("episodes")
    def score(self, members: range, trial: None = None) -> ControlResult:
        course, ids = self._course, np.array(members)
        groups = course.attempt.population // GROUP
        starts = self._task.training_seeds(course.round.seed_step(self._step), groups)

        def weights(rows: NDArray[np.int64]) -> NDArray[np.float32]:
            drawn = np.stack([self._noise_of(x // GROUP)[x % GROUP] for x in ids[rows].tolist()])
            return np.asarray(self._mean + np.float32(course.noise.size) * self._scale * drawn)

        policy, observe = self._averaged, self._averaged.architecture.normalize
        episodes = self._task.play(policy, starts[ids // GROUP], weights, observe, self._cutoff())
        return ControlResult.of(members, episodes)

    def reduce(self, result: ControlResult) -> Reduction[AutoUpdate]:
        episodes, policy, before, cutoff = result.episodes, self._averaged, self._course, self._cutoff()
        metrics = scoring.report(episodes, episodes.reward, self._task.description.parts, self._step, "noise")
        scores = Scores.of(episodes, self._shift, cutoff.horizon)
        moments = result.merged_into(policy.moments) if policy.architecture.normalize else policy.moments
        weights, course = scores.weights, before.after(scores, self._method)
        if self._warms_up:
            weights, course = 0 * weights, before
        decision, samples = self._decided(course)
        news = [*([] if self._step else [self._introduction()]), *decision.news]
        horizon = decision.standing.course.horizon
        is_new = horizon.mark != before.horizon.mark or not before.attempt.steps
        if is_new and horizon.steps != before.horizon.steps and not news:
            news = [f"From now on, training episodes {horizon.described()}."]
        metrics |= {
            "flat": int(scores.is_flat),
            "noise": before.noise.size,
            "population": before.attempt.population,
            "horizon": cutoff.horizon,
            "ended_early": int((scores.stopped & (scores.length != cutoff.horizon)).sum()),
            "restarts": before.attempt.number,
        }
        row = {"samples": int(episodes.length.sum()) + samples, CHECK_SAMPLES: samples, NEWS: news}
        update = AutoUpdate(weights, moments, decision)
        return Reduction(update, row | {f"train/{key}": x for key, x in metrics.items()})

    def update(self, update: AutoUpdate | SigmaChoice) -> Row:
        assert isinstance(update, AutoUpdate)  # this method has no sigma to probe
        decision, old, moments = update.decision, self._averaged, update.moments
        attempt = decision.standing.course.attempt
        if decision.goes_on_from == "current":
            mean = self._mean + self._change(update.weights)
            scoring.check_finite(mean, self._step, "noise")
            share = 1 / (1 + _AVERAGED * attempt.steps)
            averaged = (old.weights + share * (mean - old.weights)).astype(np.float32)
        elif decision.goes_on_from == "model":
            mean, averaged, moments = self._model.weights, self._model.weights, self._model.moments
        else:
            rng = np.random.default_rng(seeds.entropy(self._seed, seeds.Stream.WEIGHTS, 2, attempt.number))
            mean = averaged = old.network.init(rng)
            if attempt.number < self._attempts.heats:  # so that every heat begins as the first did
                moments = Moments.empty(len(moments.mean), moments.double)
        self._mean, self._averaged, self._standing = mean, old.trained(averaged, moments), decision.standing
        if decision.standing.to_beat is None:
            self._model = self._averaged
        elif decision.keeps_current:
            self._model = old
        self._step, self.last_update = self._step + 1, update
        return {}

    def probe(self, score: Callable[[range, None], ControlResult] | None = None) -> NoReturn:
        raise AssertionError("auto-es has no sigma to probe")

    def load_model(self, model: Policy) -> None:
        self._model = self._model.trained(model.weights, model.moments)

    def checksum(self) -> int:
        return checksum(self._model, self.state())

    def model(self) -> Policy:
        return self._model

    def learnt(self) -> Policy:
        return self._averaged

    def state(self) -> Arrays:
        policy, (course, to_beat, leader) = self._averaged, self._standing
        own = {"step": self._step, "mean": self._mean, "averaged": policy.weights}
        own |= {} if to_beat is None else {"to_beat": to_beat}
        state = {key: np.asarray(x) for key, x in own.items()} | stored("moments", policy.moments)
        return state | course.arrays() | (leader.arrays("leader.") if leader else {})

    def restore(self, state: Arrays) -> None:
        self._step, self._mean = int(state["step"]), state["mean"]
        moments = restored("moments", self._model.moments, state)
        self._averaged = self._model.trained(state["averaged"], moments)
        self._standing = Standing(
            self._course.restored(state),
            float(state["to_beat"]) if "to_beat" in state else None,
            self._course.restored(state, "leader.") if "leader.attempt.number" in state else None,
        )
        if (
            TASK_CHANGED in state and self._step
        ):  # no earlier score holds, so the search goes on from the model
            if self._standing.to_beat is not None:
                self._mean, self._averaged = self._model.weights, self._model
            self._standing = self._attempts.without_scores(self._course)

    @property
    def _course(self) -> Course:
        return self._standing.course

    @property
    def _shift(self) -> float:
        """Every second attempt keeps half of the survival bonus: with none, falling at once can look best."""
        if self._method.shift != "auto":
            return self._method.shift
        return self._task.survival_bonus / (1 + self._attempts.failures(self._course.attempt.number) % 2)

    @property
    def _warms_up(self) -> bool:
        """Whether this step only measures the observations, without which no noise has a known size."""
        return self._averaged.architecture.normalize and not self._averaged.moments.seen

    def _cutoff(self) -> Cutoff:
        if self._warms_up and not self._task.device:
            return _WARM_UP
        return self._course.horizon.cutoff(self._shift, self._method.early_stop)

    def _noise_of(self, group: int) -> NDArray[np.float32]:
        return self._noise(self._seed, self._step, group, self._mean.size)

    def _change(self, weights: NDArray[np.float64]) -> NDArray[np.float32]:
        total = np.zeros_like(self._mean)
        for group, own in enumerate(weights.astype(np.float32).reshape(-1, GROUP, 1)):
            total += (own * self._noise_of(group)).sum(axis=0)  # a matrix product would round by machine
        return np.float32(self._method.lr * self._course.noise.size) * self._scale * total

    def _decided(self, course: Course) -> tuple[Decision, int]:
        """Return how the search goes on, and the samples that deciding took."""
        samples = 0

        def score() -> float:
            nonlocal samples
            starts = seeds.training_seeds(self._seed, 0, _CHECK_EPISODES, seeds.Stream.SELECTION)
            episodes = self._task.play(self._averaged, starts, draft=0)
            samples, mean = int(episodes.length.sum()), float(episodes.reward.mean())
            return -math.inf if math.isnan(mean) else mean

        decision = self._attempts.decide(self._standing._replace(course=course), self._step, score)
        return decision, samples

    def _introduction(self) -> str:
        method, heats = self._method, self._attempts.heats
        race = f" First, {heats} starts race for {HEAT} steps each." * bool(heats)
        return (
            f"Training {self._model!r} with {method.population} members and noise {method.noise:.2g}. Each "
            f"member plays one episode a step, and each {GROUP} share a start state.{race}"
        )
