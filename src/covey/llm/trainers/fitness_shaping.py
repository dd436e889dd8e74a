"""Turns a step's rewards into each member's weight in the update."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from covey.fitness import centered_ranks, is_flat
from covey.llm.rollout.episodes import Episode

_OFFSET = 1e4  # rewards this many times larger than their differences would lose the differences to rounding


def comparable(episodes: Sequence[Episode], prompts: int) -> list[Episode]:
    """Fail each episode that lacks a part which others earned on that problem, so None cannot count as 0."""
    judged = list(episodes)
    for prompt in range(prompts):
        omissions = [episode.omitted for episode in episodes[prompt::prompts] if episode.parts]
        shared = frozenset.intersection(*omissions) if omissions else frozenset()
        for index in range(prompt, len(episodes), prompts):
            if episodes[index].omitted - shared:
                judged[index] = replace(episodes[index], reward=np.nan)
    return judged


def mean_rewards(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each member's mean of [members, prompts] rewards, or NaN if any of its episodes failed."""
    return _mean_leads(rewards) + float(np.nanmin(rewards, axis=0).mean())


def _mean_leads(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each member's mean lead over the lowest reward of each prompt, which no offset changes.

    Means that differ only by rounding, as those of the same rewards in another order do, are made equal.
    """
    leads = rewards - np.nanmin(rewards, axis=0)
    rounding = 1e-12 * np.nanmax(leads) + 8 * np.finfo(float).eps * np.nanmax(abs(rewards), axis=0).mean()
    means: NDArray[np.float64] = leads.mean(axis=1)
    order = np.argsort(means)
    tied = np.append(False, np.diff(means[order]) <= rounding)
    means[order] = means[order][~tied][np.cumsum(~tied) - 1]
    return means


def shaped(rewards: NDArray[np.float64], shaping: str) -> NDArray[np.float64]:
    """Return the members' weights, which are all 0 if no member did better than another.

    `rewards` is [members, prompts], with NaN where an episode failed.
    """
    failed, lowest = np.isnan(rewards), np.nanmin(rewards, axis=0)
    rewards = np.where(failed, lowest, rewards)
    largest, widest = abs(rewards).max(), (rewards - lowest).max()
    if 0 < widest < largest / _OFFSET:
        fitness, rewards = _mean_leads(rewards) / widest, (rewards - lowest) / widest
    else:
        rewards = rewards / (largest or 1)
        fitness = rewards.mean(axis=1).round(12)  # the same rewards in another order are a tie
    # Each failure puts a member just below all those with fewer failures, and keeps the order among equals.
    penalty = failed.sum(axis=1) * (np.ptp(fitness) or 1) * (1 + 1 / len(fitness))
    rewards, fitness = rewards - penalty[:, None], fitness - penalty
    if is_flat(fitness):
        return np.zeros(len(fitness))
    values = centered_ranks(fitness) if shaping == "ranks" else fitness
    # "per-prompt" divides by the spread of all rewards about their prompt's mean, so that noisy rankings take
    # smaller steps.
    spread = (rewards - rewards.mean(axis=0)).std() if shaping == "per-prompt" else values.std()
    weights: NDArray[np.float64] = (values - values.mean()) / spread
    return weights
