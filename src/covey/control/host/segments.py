"""Playing a fixed number of steps on a batched environment. When an episode ends, the next one starts."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control import repeatability
from covey.control.envs.batched import BatchedEnv, EpisodeError, Ids, StepResult
from covey.control.policy.distributions import ActionNoise, Exploration
from covey.control.policy.network import Carry
from covey.control.policy.policy import Policy
from covey.control.rollout.types import LARGEST, Segment, Transitions

_RESET_TRIES = 20


class Positions(NamedTuple):
    """How far some environments have got, with one row for each."""

    episode: NDArray[np.int64]  # counted from 0; together with the environment's number, it decides the seed
    age: NDArray[np.int64]  # the steps taken in that episode
    features: NDArray[Any]
    progress: NDArray[Any]  # of the curriculum, when that episode began

    def skipping(self, episodes: int) -> "Positions":
        """Return the positions at the start of a later episode."""
        return self._replace(episode=self.episode + episodes, age=0 * self.age)


@dataclass
class SegmentJob:
    policy: Policy
    exploration: Exploration
    noise: ActionNoise  # [steps, environments, ...]
    seed: int
    numbers: NDArray[np.int64]  # each environment's number in the whole run
    ids: Ids  # and its id in this worker
    positions: Positions
    carry: Carry[NDArray[Any]]
    history: NDArray[Any] | None  # the actions to replay, if the environments are not at `positions` yet
    tolerant: bool
    weights: NDArray[np.float32] | None = None  # a row for each environment, in place of the policy's own
    draft: int = 0  # the level of draft physics; 0 is the true task
    progress: float = 1.0  # of the curriculum, for the episodes that begin in this segment


@dataclass
class SegmentResult:
    segment: Segment
    played: NDArray[Any]  # the actions as the environment took them
    positions: Positions
    carry: Carry[NDArray[Any]]
    mismatched: bool  # whether a replay ended in a different state
    tolerated: str | None


def collect(envs: BatchedEnv, job: SegmentJob) -> SegmentResult:
    return _SegmentRollout(envs, job).run()


class _SegmentRollout:
    def __init__(self, envs: BatchedEnv, job: SegmentJob) -> None:
        self._envs, self._job = envs, job
        self._episode, self._age, self._features, self._progress = (x.copy() for x in job.positions)
        self._carry = job.carry
        self._tolerated: str | None = None

    def run(self) -> SegmentResult:
        envs, job, features = self._envs, self._job, self._features
        mismatched = job.history is not None and self._replay(job.history)
        policy, shape = job.policy, job.noise.normal.shape[:2]
        seen, next_features = np.empty((2, *shape, features.shape[1]), features.dtype)
        terminated, truncated, failed = np.zeros((3, *shape), bool)
        actions, played, rewards, memory = [], [], [], list[NDArray[Any]]()
        params = policy.own_params if job.weights is None else policy.params(job.weights)
        for t, noise in enumerate(map(ActionNoise, *job.noise)):
            seen[t], before = features, self._carry
            action, self._carry, sample = policy.step(params, self._carry, features, (job.exploration, noise))
            memory += (*before, *self._carry)
            actions.append(sample)
            played.append(action)
            outcome = envs.step(job.ids, action)
            terminated[t], truncated[t] = outcome.terminated, outcome.truncated
            if outcome.errors or not math.sqrt(abs(np.vdot(outcome.features, outcome.features))) < LARGEST:
                failed[t] = self._failures(job.ids, outcome)
                outcome.features[~(abs(outcome.features) < LARGEST)] = 0
            next_features[t] = features[:] = outcome.features
            self._age += 1
            over, last = outcome.terminated | outcome.truncated | failed[t], t == shape[0] - 1
            if last or np.count_nonzero(over):
                rewards.append(envs.rewards())
                # End the episode of a robot that has diverged. Checking at any other step would make the
                # result depend on the other environments in the batch.
                if last:
                    over |= ~(abs(rewards[-1].reward[-shape[1] :]) < LARGEST)
                truncated[t] |= over & ~terminated[t]
                self._episode += over
                self._progress[over] = job.progress
                self._reset(*over.nonzero())
                self._carry = policy.reset_carry(self._carry, over)
        reward = np.concatenate([some.reward for some in rewards]).reshape(shape)
        parts = np.concatenate([some.parts for some in rewards], axis=1).T
        reward[failed | ~(abs(reward) < LARGEST)] = np.nan
        transitions = Transitions(seen, np.stack(actions), reward, terminated, truncated, next_features)
        remembered = np.reshape(memory, (shape[0], 2, shape[1], -1)).swapaxes(1, 2) if memory else None
        segment = Segment(transitions, parts.reshape(*shape, parts.shape[1]), remembered)
        positions = Positions(self._episode, self._age, features, self._progress)
        return SegmentResult(segment, np.stack(played), positions, self._carry, mismatched, self._tolerated)

    def _reset(self, rows: NDArray[np.intp]) -> None:
        """Start new episodes in these rows, skipping any episode that fails at its reset."""
        job = self._job
        for _ in range(_RESET_TRIES):
            if not len(rows):
                return
            starts = seeds.segment_seeds(job.seed, job.numbers[rows], self._episode[rows])
            outcome = self._envs.reset(job.ids[rows], seeds.staged(starts, self._progress[rows]))
            failed = self._failures(job.ids[rows], outcome)
            self._features[rows[~failed]], self._age[rows] = outcome.features[~failed], 0
            rows = rows[failed]
            self._episode[rows] += 1
        cause = f"starts every episode with a NaN or infinite observation, or one past {LARGEST:g}."
        raise EpisodeError(self._tolerated or cause)

    def _replay(self, history: NDArray[Any]) -> bool:
        """Replay each episode's actions, and return whether any episode ended up in a different state."""
        job, ages = self._job, self._job.positions.age
        self._reset(np.arange(len(ages)))
        lost = self._episode != job.positions.episode
        for t in range(ages.max()):
            (rows,) = ((t < ages) & ~lost).nonzero()
            if len(rows):
                outcome = self._envs.step(job.ids[rows], history[t - ages[rows], rows])
                self._envs.rewards()
                over = outcome.terminated | outcome.truncated | self._failures(job.ids[rows], outcome)
                self._features[rows[~over]], lost[rows] = outcome.features[~over], over
                self._age[rows] += 1
        self._episode += lost
        self._reset(*lost.nonzero())
        # Earlier weights made the carry, so a replay cannot recompute it.
        self._carry = job.policy.reset_carry(self._carry, self._age == 0)
        (mismatched,) = ((self._features != job.positions.features).any(axis=1) & (ages > 0)).nonzero()
        if not len(mismatched) or self._envs.description.nondeterministic:
            return False
        # Either the user has edited the environment, which is allowed, or the environment is not repeatable.
        first = mismatched[:1]
        starts = seeds.segment_seeds(job.seed, job.numbers[first], job.positions.episode[first])
        (seed,) = seeds.staged(starts, job.positions.progress[first]).tolist()
        repeatability.check_episode(self._envs, seed, list(history[-ages[first[0]] :, first[0]]))
        return True

    def _failures(self, ids: Ids, outcome: StepResult) -> NDArray[np.bool_]:
        """Return which rows failed. An observation after termination is never read, so it is not checked."""
        if outcome.errors:
            self._tolerated = self._tolerated or next(iter(outcome.errors.values()))
            if not self._job.tolerant:
                raise EpisodeError(self._tolerated)
        non_finite = ~(abs(outcome.features) < LARGEST).all(axis=1) & ~outcome.terminated
        return non_finite | np.isin(ids, list(outcome.errors)) if outcome.errors else non_finite
