"""What a population's episodes, which lie member by member, say of it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.control.episodes import Episodes
from covey.control.moments import Moments
from covey.control.policy import Policy
from covey.errors import RunError
from covey.fitness import is_flat
from covey.run.protocols import Row


def by_member(values: NDArray[Any], members: int) -> NDArray[np.float64]:
    means: NDArray[np.float64] = values.reshape(members, -1).mean(axis=1)
    return means


def fitness(episodes: Episodes, members: int, shift: float) -> NDArray[np.float64]:
    """Shifted rewards, with differences no larger than the rounding of their sums made into ties.

    A shift can cancel a reward and leave only that rounding, which a strategy would take for a signal.
    """
    rewards, lengths = by_member(episodes.reward, members), by_member(episodes.length, members)
    fitness = rewards - shift * lengths
    rounding = np.finfo(float).eps * lengths * np.maximum(abs(rewards), abs(shift * lengths))
    order = np.argsort(fitness)
    ranked, rounding = fitness[order], rounding[order]
    tied = np.append(False, np.diff(ranked) <= rounding[1:] + rounding[:-1])
    fitness[order] = ranked[~tied][np.cumsum(~tied) - 1]
    return fitness


def report(episodes: Episodes, fitness: NDArray[Any], parts: tuple[str, ...], step: int) -> Row:
    rewards = by_member(episodes.reward, len(fitness))
    if np.isnan(rewards).all():
        raise RunError(
            f"At step {step + 1} every member failed, or met a reward or observation that is NaN "
            "or infinite. Check the environment; if large actions upset it, lower method.sigma."
        )
    spread = {"max": float(np.nanmax(rewards)), "std": float(np.nanstd(rewards))}
    return episodes.summary(parts) | spread | {"flat": int(is_flat(fitness))}


def check_finite(mean: NDArray[np.float32], step: int) -> None:
    if not np.isfinite(mean).all():
        raise RunError(f"At step {step + 1} the weights overflowed. Lower method.lr or method.sigma.")


def observed(policy: Policy, episodes: Episodes) -> Moments:
    """The policy's normaliser, once it has seen the episodes that did not fail."""
    if not policy.architecture.normalize:
        return policy.moments
    whole = episodes.whole
    return policy.moments.merged(episodes.length[whole], episodes.mean[whole], episodes.m2[whole])


def flat(row: Row) -> str | None:
    if not row["train/flat"]:
        return None
    return (
        f"At step {row['step']} every member had the same fitness (mean reward {row['train/reward']:.6g}), "
        "so the weights did not move. If that is not the task's best, members act too much alike or the "
        "reward ignores them: try a larger method.sigma or a denser reward, or method.shift = 0 if the "
        "reward is only for surviving."
    )
