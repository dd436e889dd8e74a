"""Observations under random actions: the reference batch of virtual batch normalisation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control.envs.batched import BatchedEnv, EpisodeError
from covey.control.policy.heads import make_head

# Steps for each observation that is kept. Neighbours are nearly the same, and would understate the spread.
_SPACING = 16


@dataclass
class ReferenceJob:
    count: int
    seed: int
    tolerant: bool  # whether an error only ends its episode


def sample(slots: BatchedEnv, job: ReferenceJob) -> NDArray[Any]:
    """Features [count, features], from one episode after another in the first slot."""
    rng, slot = np.random.default_rng(job.seed), np.zeros(1, np.int32)
    head = make_head(slots.description.actions, squash=False, bins=0)
    kept: list[NDArray[Any]] = []
    over, error = True, "gave only observations that are NaN or infinite."
    for step in range(job.count * _SPACING):
        if over:
            outcome = slots.reset(slot, seeds.training_seeds(job.seed, step, 1))
        else:
            outcome = slots.step(slot, head(rng.uniform(-1, 1, (1, head.outputs)).astype(np.float32)))
            slots.rewards()  # or they would be counted in the next job
        if outcome.errors:
            error = outcome.errors[0]
            if not job.tolerant:
                raise EpisodeError(error)
        sound = not outcome.errors and np.isfinite(outcome.features).all()
        over = not sound or outcome.terminated[0] or outcome.truncated[0]
        if sound and len(kept) <= step // _SPACING:
            kept.append(outcome.features[0])
        elif sound and rng.random() * (step % _SPACING + 1) < 1:  # any of its stretch, or periods would alias
            kept[-1] = outcome.features[0]
    if not kept:
        raise EpisodeError(error)
    return np.resize(kept, (job.count, len(kept[0])))
