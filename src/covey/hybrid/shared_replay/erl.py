"""Evolutionary reinforcement learning (Khadka and Tumer 2018, arXiv 1805.07917)."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import Field

from covey.hybrid.shared_replay.settings import Repeat, SharedReplay
from covey.lazy import jax
from covey.recipe.loading import Tables
from covey.recipe.settings import Whole
from covey.rl.learner import Metrics
from covey.rl.learners.off_policy import ReplayLearner

_GA = {"mutation": "relative", "sigma": 0.1, "crossover": 0.5, "crossover_unit": "neuron"}


class Erl(SharedReplay):
    """ERL: an RL actor learns from a population's episodes and its own, and joins that population."""

    learner_kind: ClassVar[tuple[type[ReplayLearner], str]] = (
        ReplayLearner,
        'a learner with a replay buffer: "td3", "ddpg", "sac", "dqn" or your own',
    )
    strategy_defaults: ClassVar[dict[str, Tables]] = {
        "ga": _GA | {"elite_fraction": 0.2, "parent_fraction": 1.0},
        "cem": {"sigma": 0.03},
        "vanilla-es": {"elite_fraction": 0.3},
    }
    explores: ClassVar[bool] = True

    inject_every: Whole = Field(1, ge=1, le=2**31 - 1)
    """The RL actor replaces a member once in this many generations."""

    @property
    def rl_actors(self) -> int:
        return 1

    def injects(self, step: int) -> bool:
        return step % self.inject_every == 0

    def train_actors(
        self, learner: Any, state: Any, members: jax.Array, repeat: Repeat
    ) -> tuple[Any, jax.Array, Metrics]:
        state, metrics = repeat(learner.update, state)
        return state, learner.actor.weights(state.actor.parameters)[None], metrics
