"""Every random number in a run is a pure function of the recipe's seed and of the number's purpose."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

# Evaluation seeds lie below this and training seeds above it. Both fit the int32 that C simulators take.
_BOUNDARY = 2**30
_EVALUATION_STRIDE = 100_000  # the upper limit of eval.episodes


class Stream(IntEnum):
    """The purpose of a random number. The values are part of the run format: changing one changes
    every run.
    """

    WEIGHTS = 0
    NOISE = 1
    EPISODES = 2
    ACTIONS = 3
    SELECTION = 4
    SETTINGS = 5
    DRAFT = 6


def entropy(seed: int, stream: Stream, *counters: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(stream), *counters))


def training_seeds(
    seed: int, step: int, episodes: int, stream: Stream = Stream.EPISODES
) -> NDArray[np.int64]:
    """Return the seeds of a step's training episodes, which all members share."""
    words = entropy(seed, stream, step).generate_state(episodes)
    return _BOUNDARY + words.astype(np.int64) % _BOUNDARY


def segment_seeds(seed: int, envs: NDArray[np.int64], episodes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the seeds of RL episodes, given each one's environment index and episode count in it."""
    pairs = zip(envs.tolist(), episodes.tolist(), strict=True)
    words = np.concatenate([entropy(seed, Stream.EPISODES, *pair).generate_state(1) for pair in pairs])
    return _BOUNDARY + words.astype(np.int64) % _BOUNDARY


def evaluation_seeds(seed: int, episodes: int) -> NDArray[np.int64]:
    """Return consecutive seeds, so that anyone can replay an evaluation in Gymnasium."""
    return (seed * _EVALUATION_STRIDE % _BOUNDARY + np.arange(episodes)) % _BOUNDARY
