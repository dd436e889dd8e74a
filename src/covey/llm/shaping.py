"""From a step's episodes to each member's weight in the update."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from covey.fitness import centered_ranks, is_flat
from covey.llm.episodes import Episode


def comparable(episodes: Sequence[Episode], prompts: int) -> list[Episode]:
    """Fail each episode that lacks a part which other members earned there, or its None would count as 0."""
    judged = list(episodes)
    for prompt in range(prompts):
        omissions = [episode.omitted for episode in episodes[prompt::prompts] if episode.parts]
        shared = frozenset.intersection(*omissions) if omissions else frozenset()
        for index in range(prompt, len(episodes), prompts):
            if episodes[index].omitted - shared:
                judged[index] = replace(episodes[index], reward=np.nan)
    return judged


def shaped(rewards: NDArray[np.float64], shaping: str) -> NDArray[np.float64]:
    """From [members, prompts] rewards, NaN where an episode failed. All are 0 if no member did better."""
    failed = np.isnan(rewards)
    rewards = np.where(failed, np.nanmin(rewards, axis=0), rewards) / (np.nanmax(abs(rewards)) or 1)
    fitness = rewards.mean(axis=1).round(12)  # the same rewards in another order are a tie
    # Each failure puts a member just below all those with fewer, and the rest still rank among themselves.
    penalty = failed.sum(axis=1) * (np.ptp(fitness) or 1) * (1 + 1 / len(fitness))
    rewards, fitness = rewards - penalty[:, None], fitness - penalty
    if is_flat(fitness):
        return np.zeros(len(fitness))
    values = centered_ranks(fitness) if shaping == "ranks" else fitness
    # One spread for all the rewards, each about its prompt's mean, so noisy rankings take smaller steps.
    spread = (rewards - rewards.mean(axis=0)).std() if shaping == "per-prompt" else values.std()
    weights: NDArray[np.float64] = (values - values.mean()) / spread
    return weights
