"""Fitness and metrics from a population's episodes, which are ordered by member."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.control.policy.heads import Continuous
from covey.control.policy.mlp import Mlp
from covey.control.policy.normalizer import Moments
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Episodes
from covey.errors import RunError
from covey.evolution.strategy import Strategy
from covey.fitness import is_flat, refined
from covey.recipe.es import Schedule
from covey.recipe.settings import MethodSettings
from covey.run.protocols import Row

_REACH_WEIGHTS = 2**18  # the number of noise values drawn for one estimate


def by_member(values: NDArray[Any], members: int) -> NDArray[np.float64]:
    means: NDArray[np.float64] = values.reshape(members, -1).mean(axis=1)
    return means


def fitness(episodes: Episodes, members: int, shift: float) -> NDArray[np.float64]:
    """Return each member's shifted reward, making ties of differences that are within rounding error.

    A shift can cancel a reward and leave only rounding error, which a strategy would take for a signal.
    """
    rewards, lengths = by_member(episodes.reward, members), by_member(episodes.length, members)
    fitness = rewards - shift * lengths
    if episodes.residual is not None:
        sums, residuals = (x.reshape(members, -1) for x in (episodes.reward, episodes.residual))
        shifted = sums - shift * episodes.length.reshape(members, -1)
        fitness = refined(fitness, shifted, residuals, lengths.max())
    rounding = np.finfo(float).eps * lengths * np.maximum(abs(rewards), abs(shift * lengths))
    order = np.argsort(fitness)
    ranked, rounding = fitness[order], rounding[order]
    tied = np.append(False, np.diff(ranked) <= rounding[1:] + rounding[:-1])
    fitness[order] = ranked[~tied][np.cumsum(~tied) - 1]
    return fitness


def report(
    episodes: Episodes, fitness: NDArray[Any], parts: tuple[str, ...], step: int, noise: str = "sigma"
) -> Row:
    """`noise` is the method's name for the size of its noise."""
    rewards = by_member(episodes.reward, len(fitness))
    if np.isnan(rewards).all():
        raise RunError(
            f"At step {step + 1} every member failed, or met a reward or observation that is NaN "
            f"or infinite. Check the environment; if large actions upset it, lower method.{noise}."
        )
    spread = {"max": float(np.nanmax(rewards)), "std": float(np.nanstd(rewards))}
    return episodes.summary(parts) | spread | {"flat": int(is_flat(fitness))}


def check_finite(mean: NDArray[np.float32], step: int, noise: str = "sigma") -> None:
    if not np.isfinite(mean).all():
        raise RunError(f"At step {step + 1} the weights overflowed. Lower method.lr or method.{noise}.")


def updated_moments(policy: Policy, episodes: Episodes) -> Moments:
    """Return the policy's moments, updated with the episodes that succeeded."""
    return episodes.merged_into(policy.moments) if policy.architecture.normalize else policy.moments


def is_frozen(method: MethodSettings, step: int, searched: Mapping[str, Any] | None = None) -> bool:
    """Return whether a rate of 0 freezes the weights in this step. If so, the normaliser must not change.

    `searched` overrides the method's own settings, with a value for every member of PBT.
    """

    def is_zero(key: str) -> bool:
        first = (searched or {}).get(key, getattr(method, key, 1))
        schedule = getattr(method, f"{key}_schedule", None)
        now = schedule.at(first, np.asarray(step)) if isinstance(schedule, Schedule) else first
        return bool(np.all(now == 0))

    return is_zero("lr") or (isinstance(method, Strategy) and is_zero("sigma"))


def reach(policy: Policy, sigma: float) -> float | None:
    """Estimate how far noise of this sigma moves the actions, as a fraction of their limit.

    The observations are drawn from the normaliser, so the estimate costs no episode. The result is None for a
    policy whose reach cannot be estimated.
    """
    head, moments = policy.head, policy.moments
    if not (moments.seen and isinstance(policy.network, Mlp) and isinstance(head, Continuous)):
        return None
    if head.integer or not (head.bounded & (head.scale > 0)).all():
        return None
    rng, squares = np.random.default_rng(0), []
    for _ in range(int(np.clip(_REACH_WEIGHTS // policy.weights.size, 1, 32))):
        features = rng.normal(moments.mean, moments.std(), (8, len(moments.mean)))
        member = policy.weights + np.float32(sigma) * rng.standard_normal(policy.weights.size, np.float32)
        carry = policy.initial_carry(len(features))
        moved = policy.step(policy.params(member[None]), carry, features).action
        change = moved - policy.step(policy.own_params, carry, features).action
        squares.append((change.reshape(len(features), -1) / head.scale) ** 2)
    mean = float(np.mean(squares))
    return math.sqrt(mean) if math.isfinite(mean) else None
