"""Playing a fixed number of steps on a batch of slots. An episode that ends gives way to the next."""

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
    """Where some environments are, a row each."""

    episode: NDArray[np.int64]  # counted from 0. With the environment's number, it decides the seed.
    age: NDArray[np.int64]  # steps taken in it
    features: NDArray[Any]


@dataclass
class Collect:
    policy: Policy
    exploration: Exploration
    noise: ActionNoise  # [steps, environments, ...]
    seed: int
    numbers: NDArray[np.int64]  # of the environments
    ids: Ids  # their slots
    positions: Positions
    carry: Carry[NDArray[Any]]
    history: NDArray[Any] | None  # if the slots are not there yet: the latest actions, to replay
    tolerant: bool
    weights: NDArray[np.float32] | None = None  # a row for each environment, in place of the policy's own


@dataclass
class Collected:
    segment: Segment
    played: NDArray[Any]  # the actions as the environment took them
    positions: Positions
    carry: Carry[NDArray[Any]]
    strayed: bool  # a replay did not lead to the same place
    tolerated: str | None


def collect(slots: BatchedEnv, job: Collect) -> Collected:
    return _Collection(slots, job).run()


class _Collection:
    def __init__(self, slots: BatchedEnv, job: Collect) -> None:
        self._slots, self._job = slots, job
        self._episode, self._age, self._features = (x.copy() for x in job.positions)
        self._carry = job.carry
        self._tolerated: str | None = None

    def run(self) -> Collected:
        slots, job, features = self._slots, self._job, self._features
        strayed = job.history is not None and self._replay(job.history)
        policy, shape = job.policy, job.noise.normal.shape[:2]
        seen, following = np.empty((2, *shape, features.shape[1]), features.dtype)
        terminated, truncated, failed = np.zeros((3, *shape), bool)
        actions, played, earned = [], [], []
        params = policy.own_params if job.weights is None else policy.params(job.weights)
        for t, noise in enumerate(map(ActionNoise, *job.noise)):
            seen[t] = features
            action, self._carry, sample = policy.step(params, self._carry, features, (job.exploration, noise))
            actions.append(sample)
            played.append(action)
            outcome = slots.step(job.ids, action)
            terminated[t], truncated[t] = outcome.terminated, outcome.truncated
            if outcome.errors or not math.sqrt(abs(np.vdot(outcome.features, outcome.features))) < LARGEST:
                failed[t] = self._failures(job.ids, outcome)
                outcome.features[~(abs(outcome.features) < LARGEST)] = 0
            following[t] = features[:] = outcome.features
            self._age += 1
            over, last = outcome.terminated | outcome.truncated | failed[t], t == shape[0] - 1
            if last or np.count_nonzero(over):
                earned.append(slots.rewards())
                if last:  # a robot that has diverged. At other times it would depend on its neighbours.
                    over |= ~(abs(earned[-1].reward[-shape[1] :]) < LARGEST)
                truncated[t] |= over & ~terminated[t]
                self._episode += over
                self._reset(*over.nonzero())
                self._carry = policy.reset_carry(self._carry, over)
        reward = np.concatenate([some.reward for some in earned]).reshape(shape)
        parts = np.concatenate([some.parts for some in earned], axis=1).T
        reward[failed | ~(abs(reward) < LARGEST)] = np.nan
        transitions = Transitions(seen, np.stack(actions), reward, terminated, truncated, following)
        segment = Segment(transitions, parts.reshape(*shape, parts.shape[1]))
        positions = Positions(self._episode, self._age, features)
        return Collected(segment, np.stack(played), positions, self._carry, strayed, self._tolerated)

    def _reset(self, rows: NDArray[np.intp]) -> None:
        """An episode that fails at its start is passed over."""
        job = self._job
        for _ in range(_RESET_TRIES):
            if not len(rows):
                return
            starts = seeds.segment_seeds(job.seed, job.numbers[rows], self._episode[rows])
            outcome = self._slots.reset(job.ids[rows], starts)
            failed = self._failures(job.ids[rows], outcome)
            self._features[rows[~failed]], self._age[rows] = outcome.features[~failed], 0
            rows = rows[failed]
            self._episode[rows] += 1
        raise EpisodeError(self._tolerated or "starts every episode with a NaN or infinite observation.")

    def _replay(self, history: NDArray[Any]) -> bool:
        """Take each episode through its actions again. Returns whether any ended up somewhere else."""
        job, ages = self._job, self._job.positions.age
        self._reset(np.arange(len(ages)))
        lost = self._episode != job.positions.episode
        for t in range(ages.max()):
            (rows,) = ((t < ages) & ~lost).nonzero()
            if len(rows):
                outcome = self._slots.step(job.ids[rows], history[t - ages[rows], rows])
                self._slots.rewards()
                over = outcome.terminated | outcome.truncated | self._failures(job.ids[rows], outcome)
                self._features[rows[~over]], lost[rows] = outcome.features[~over], over
                self._age[rows] += 1
        self._episode += lost
        self._reset(*lost.nonzero())
        # Earlier weights made the carry, so a replay cannot recompute it.
        self._carry = job.policy.reset_carry(self._carry, self._age == 0)
        (strayed,) = ((self._features != job.positions.features).any(axis=1) & (ages > 0)).nonzero()
        if not len(strayed) or self._slots.description.nondeterministic:
            return False
        # Either the environment has been edited, which is the user's choice, or it cannot be trusted.
        first = strayed[:1]
        (seed,) = seeds.segment_seeds(job.seed, job.numbers[first], job.positions.episode[first]).tolist()
        repeatability.check_episode(self._slots, seed, list(history[-ages[first[0]] :, first[0]]))
        return True

    def _failures(self, ids: Ids, outcome: StepResult) -> NDArray[np.bool_]:
        """What follows a termination is never read, so it may be anything."""
        if outcome.errors:
            self._tolerated = self._tolerated or next(iter(outcome.errors.values()))
            if not self._job.tolerant:
                raise EpisodeError(self._tolerated)
        blind = ~(abs(outcome.features) < LARGEST).all(axis=1) & ~outcome.terminated
        return blind | np.isin(ids, list(outcome.errors)) if outcome.errors else blind
