"""Checking that an environment is a function of its seed and actions.

Scores, comparisons between members and resuming all rest on that. So a few short episodes are recorded, and
then played again: later, in another copy of the environment, and beside other episodes.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey import seeds, usercode
from covey.control.envs import randomness
from covey.control.envs.batched import BatchedEnv, EpisodeError
from covey.control.policy.heads import make_head
from covey.control.policy.policy import Policy

# The opening check records episodes until it reaches one of these.
_EPISODES, _STEPS, _SECONDS = 8, 200, 0.1
_LEAST_STEPS = 4  # of an episode, however slow the environment is
_REFERENCE_STEPS = 20  # that are played again at every evaluation
_POLICY_STEPS = 2000
_COLUMNS = 1024  # a longer observation is kept as this many sums

# A difference below this share of a value's size is rounding.
_ROUNDING = 1e-5
# A value far from zero counts as this many times its range, down to what its precision can hold.
_RANGES, _FLOAT32_SHARE, _FLOAT64_SHARE = 1000, 0.05, 1e-5
# Physics can magnify rounding without bound, but not by this factor in one step.
_JUMP = 1e5

Act = Callable[[int, NDArray[Any]], NDArray[Any] | None]  # a time and features, to an action or None to stop

_ENV_CAUSES = {
    "again": (
        "when it was played again. It keeps something from one episode to the next, such as a wrapper's "
        "running statistics, or it draws random numbers that the seed does not decide. Clear all state in "
        "reset, draw from self.np_random, and leave normalising to Covey"
    ),
    "copy": (
        "in another copy of it. Its constructor or its module draws random numbers. Draw them in reset from "
        "self.np_random, or give them a fixed seed"
    ),
    "together": (
        "when another copy played beside it. Its copies share state, such as a class attribute or a global "
        "variable. Keep that state on self"
    ),
    "process": (
        "in another process. Its module draws random numbers as it is imported. Draw them in reset from "
        "self.np_random, or give them a fixed seed"
    ),
    "later": (
        "later in the run, or in another worker. It changes with the episodes that it has played, as a "
        "curriculum does, or its module draws random numbers, so its scores cannot be compared. Make the "
        "difficulty an argument in task.args, and start each stage from the last with model.init"
    ),
}
_ROBOT_STATE = (
    "A robot must keep nothing about episodes on self, treat each row on its own, and draw only from the "
    "`random` that reset is given. Keep a goal in mocap_pos or userdata. For the previous action, add "
    '"ctrl" to fields and read before.ctrl'
)
_DECLARE = (
    " If its episodes cannot be repeated, as on real hardware, set `nondeterministic = True` on it or on a "
    "wrapper around it."
)


class Unrepeatable(EpisodeError):
    """The same seed and actions gave another episode."""


class RecordedEpisode(NamedTuple):
    """An episode, up to its first error if it has one."""

    seed: int
    actions: list[NDArray[Any]]
    observations: NDArray[np.float64]  # [steps + 1, columns]
    rewards: NDArray[np.float64]  # [steps + 1, 1], from the reset on, where it is 0
    endings: NDArray[np.float64]  # [steps + 1, 2]: terminated and truncated

    @property
    def double(self) -> bool:
        """Whether float32 would round one of the first observations. Sums of features cannot show that."""
        first = self.observations[: _LEAST_STEPS + 1]
        return first.shape[-1] < _COLUMNS and not _fits_float32(first).all()


@dataclass
class Check:
    """The opening check, on one slot or two. Its reply has the reference for later audits."""

    slots: int


@dataclass
class Audit:
    """For what a short check misses: slow change, and randomness in states that only a policy reaches."""

    reference: RecordedEpisode | None
    policy: Policy | None
    seed: int
    occasion: str = "later"  # the key of the cause to name if the reference differs


def check(slots: BatchedEnv, count: int, another: Callable[[], BatchedEnv] | None) -> RecordedEpisode:
    """`another` makes the environment anew, for where a second slot would not."""
    try:
        return _check(slots, count, another)
    except Unrepeatable:
        raise
    except Exception as error:  # only a robot's exceptions get here, and any of those would stop the run
        cause = f"raised {usercode.describe(error)}\nIts functions are given batches of any size."
        raise Unrepeatable(f"{cause} {_ROBOT_STATE}.") from error


def _check(slots: BatchedEnv, count: int, another: Callable[[], BatchedEnv] | None) -> RecordedEpisode:
    before = randomness.global_state()
    takes = _random_takes(slots)
    for take in reversed(takes):
        _repeat(slots, {0: take}, "again")
    # Backwards, so that the second slot's first seed is not the first slot's.
    for one, other in zip(takes[-2::-1], takes[:0:-1], strict=True) if count > 1 else ():
        try:
            _repeat(slots, {0: one, 1: other}, "together")
        except Unrepeatable:
            _repeat(slots, {1: other}, "copy")
            raise
    if slots.description.threaded and randomness.global_state() != before:
        raise Unrepeatable(f"draws from np.random or Python's random, which no seed decides. {_ROBOT_STATE}.")
    if another:
        _repeat(another(), {0: takes[-1]}, "copy")
    return takes[0]._replace(actions=takes[0].actions[:_REFERENCE_STEPS])


def audit(slots: BatchedEnv, job: Audit) -> None:
    if policy := job.policy:
        carry = policy.initial_carry(1)

        def act(step: int, features: NDArray[Any]) -> NDArray[Any] | None:
            nonlocal carry
            if step >= _POLICY_STEPS:
                return None
            actions, carry, _ = policy.step(policy.own_params, carry, features[None])
            return np.asarray(actions[0])

        _repeat(slots, {0: _record(slots, job.seed, act)}, "again")
    if job.reference:
        _repeat(slots, {0: job.reference}, job.occasion)


def check_episode(slots: BatchedEnv, seed: int, actions: Sequence[NDArray[Any]]) -> None:
    """Play these actions twice, in the first slot."""
    _repeat(slots, {0: _record(slots, seed, _scripted(actions))}, "again")


def _random_takes(slots: BatchedEnv) -> list[RecordedEpisode]:
    head, rng = make_head(slots.description.actions, squash=False, bins=0), np.random.default_rng(0)
    takes: list[RecordedEpisode] = []
    deadline, left = time.monotonic() + _SECONDS, _STEPS

    def spent() -> bool:
        return left <= 0 or time.monotonic() > deadline

    def act(step: int, _: NDArray[Any]) -> NDArray[Any] | None:
        nonlocal left
        if step >= _LEAST_STEPS and (spent() or step >= _STEPS // 2):
            return None
        left -= 1
        action: NDArray[Any] = head(rng.uniform(-1, 1, (1, head.outputs)).astype(np.float32))[0]
        return action

    for seed in seeds.training_seeds(0, 0, _EPISODES).tolist():
        if len(takes) < 2 or not spent():
            takes.append(_record(slots, seed, act))
    return takes


def _scripted(actions: Sequence[NDArray[Any]]) -> Act:
    return lambda step, _: actions[step] if step < len(actions) else None


def _record(slots: BatchedEnv, seed: int, act: Act) -> RecordedEpisode:
    # Rewards are collected at every step here and in bulk on a repeat, which shows a robot that remembers.
    return _play(slots, {0: (seed, act)}, bulk=1)[0]


def _repeat(slots: BatchedEnv, takes: dict[int, RecordedEpisode], occasion: str) -> None:
    scripts = {slot: (take.seed, _scripted(take.actions)) for slot, take in takes.items()}
    for slot, again in _play(slots, scripts, bulk=_REFERENCE_STEPS).items():
        if difference := _difference(takes[slot], again):
            cause = _ENV_CAUSES[occasion] + "." + _DECLARE
            if slots.description.threaded:
                built = " Its constructor or its module draws random numbers." * (
                    occasion in ("copy", "process")
                )
                cause = f"when it was played again.{built} {_ROBOT_STATE}."
            raise Unrepeatable(
                f"is not decided by its seed and actions: with seed {again.seed} and the same actions, "
                f"{difference} {cause}"
            )


def _play(slots: BatchedEnv, scripts: dict[int, tuple[int, Act]], bulk: int) -> dict[int, RecordedEpisode]:
    """Episodes side by side, by slot. Rewards are collected every `bulk` steps."""
    actions, observations, endings, rewards = ({slot: list[Any]() for slot in scripts} for _ in range(4))
    ids, step = np.array(list(scripts), np.int32), 0
    outcome = slots.reset(ids, np.array([seed for seed, _ in scripts.values()]))
    while True:
        chosen = {}
        for slot, features, *ending in zip(ids.tolist(), *outcome[:3], strict=True):
            if slot in outcome.errors:  # task.on_error decides about those, when the run meets one
                continue
            observations[slot].append(_shortened(features))
            endings[slot].append(ending)
            going = not any(ending) and np.isfinite(features).all()
            if going and (action := scripts[slot][1](step, features)) is not None:
                chosen[slot] = action
                actions[slot].append(action)
        if step and (step % bulk == 0 or not chosen):
            earned = slots.rewards()
            for slot, reward in zip(earned.ids.tolist(), earned.reward.tolist(), strict=True):
                rewards[slot].append(reward)
        if not chosen:
            break
        ids, step = np.array(list(chosen), np.int32), step + 1
        outcome = slots.step(ids, np.stack(list(chosen.values())))

    def take(slot: int) -> RecordedEpisode:
        moments = len(observations[slot])
        earned = np.array([0.0, *rewards[slot]])[:moments, None]
        seen, ended = np.array(observations[slot], float), np.array(endings[slot], float)
        return RecordedEpisode(scripts[slot][0], actions[slot][: max(moments - 1, 0)], seen, earned, ended)

    return {slot: take(slot) for slot in scripts}


def _shortened(features: NDArray[Any]) -> NDArray[np.float64]:
    starts = np.linspace(0, len(features), min(len(features), _COLUMNS), endpoint=False, dtype=int)
    return np.add.reduceat(features, starts, dtype=np.float64)


def _difference(first: RecordedEpisode, second: RecordedEpisode) -> str | None:
    """The first difference between two takes that rounding does not explain, in words."""
    if not (moments := min(len(first.rewards), len(second.rewards))):
        return None
    names = "observation", "reward", "ending"
    gaps = np.stack([_gaps(a[:moments], b[:moments]) for a, b in zip(first[2:], second[2:], strict=True)])
    worst = gaps.max(axis=0)
    earlier = np.maximum.accumulate(np.append(0, worst[:-1]))
    for step in np.flatnonzero(worst > np.maximum(_ROUNDING, _JUMP * earlier))[:1]:
        name = names[gaps[:, step].argmax()]
        return f"its {name} at step {step} differed" if step else "its first observation differed"
    return None


def _gaps(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """At each step, the largest difference in any column as a share of that column's size."""
    finite = np.isfinite(first) & np.isfinite(second)
    first, second = np.where(finite, first, 0), np.where(finite, second, 0)
    sizes = np.maximum(abs(first), abs(second)).max(axis=0)
    if len(first) > _LEAST_STEPS:
        both = np.vstack([first[1:], second[1:]])  # a reset has no reward
        least = sizes * np.where(_fits_float32(both), _FLOAT32_SHARE, _FLOAT64_SHARE)
        sizes = np.clip(_RANGES * np.ptp(both, axis=0), least, sizes)
    # A column that should be zero holds only rounding, which takes its size from the other columns.
    sizes = np.maximum(sizes, np.clip(0.01 * sizes.max(), np.finfo(float).tiny, 1))
    gaps: NDArray[np.float64] = (abs(first - second) / sizes).max(axis=1)
    return gaps


def _fits_float32(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each column, whether float32 holds it exactly."""
    with np.errstate(over="ignore"):
        return np.asarray(((values == values.astype(np.float32)) | np.isnan(values)).all(axis=0))
