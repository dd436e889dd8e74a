"""What every RL learner is: its settings, and pure functions over an explicit state."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field

from covey.evolution.strategy import LearningRate
from covey.lazy import jax, jnp, optax
from covey.recipe.es import CONSTANT, LrSchedule
from covey.recipe.settings import MethodSettings, Real, Whole, Width
from covey.rl import pytree

if TYPE_CHECKING:
    from covey.control.policy.distributions import Exploration
    from covey.control.rollout.types import Transitions
    from covey.rl.networks import Actor

Metrics = dict[str, Any]  # numbers, logged as train/NAME

Envs = Annotated[Whole, Field(ge=1, le=1_000_000, description="Environments that run side by side.")]
Rollout = Annotated[
    Whole, Field(ge=1, le=1_000_000, description="Actions that each of them takes in a step.")
]
Batch = Annotated[Whole, Field(ge=1, le=2**31 - 1, description="Samples in each gradient update.")]
Layers = Annotated[
    tuple[Width, ...], Field(max_length=100, description="Widths of the critic's hidden layers.")
]
GradientLimit = Annotated[
    Real, Field(gt=0, description="A gradient with a larger norm is scaled down to this.")
]

_EVALUATIONS, _LEAST_STEPS = 10, 100  # in a run with the default budget


class Trained(NamedTuple):
    parameters: Any
    moments: Any  # the optimiser's


class Band(NamedTuple):
    """The rewards that a learner takes as they are. `covey.rl.units` converts any others."""

    least: float  # of their range
    most: float  # of their root mean square
    offset: float  # the most times their range that their mean may lie from zero


class State(NamedTuple):
    """A learner may use any other pytree that has an `actor`."""

    actor: Trained
    own: Any = ()


class Learner(MethodSettings):
    """Settings as fields, and pure JAX functions. Define `explore` and `update`; see docs/own-method.md.

    Once fitted it is a pytree whose leaves are its float settings, so learners that differ in those vmap.
    """

    trainer: ClassVar[str] = "covey.rl.trainer:RlTrainer"
    model_defaults: ClassVar[dict[str, Any]] = {"hidden": (64, 64), "obs_clip": 10.0}
    updates_on_device: ClassVar[bool] = True
    default_samples: ClassVar[int] = 200_000
    first_values: ClassVar[tuple[str, ...]] = ()  # the settings that only `init` reads

    envs: Envs = 8
    rollout: Rollout = 256
    discount: Real = Field(0.99, ge=0, le=1)
    """What a reward is worth one action earlier: gamma."""
    lr: LearningRate = 3e-4
    lr_schedule: LrSchedule = CONSTANT
    hold: Whole = Field(0, ge=0, le=2**31 - 1)
    """Samples for which the policy stays as it is at first, while any critic learns."""

    _actor: Any = None
    _moving: Any = True  # whether `hold` is over

    @property
    def episodes_per_step(self) -> int:
        return self.envs

    @property
    def persistent_envs(self) -> int:
        return self.envs

    @property
    def samples_per_step(self) -> int:
        return self.envs * self.rollout

    @property
    def ordinary_rewards(self) -> Band | None:
        """None takes any. This band is wide, since a user's learner may have settings in the task's units."""
        return Band(1e-3, 1e4, 100)

    def without_reward_statistics(self, state: Any) -> Any:
        """The state to go on from when the units of the rewards have changed. It is not traced."""
        return state

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        samples = max(self.default_samples, _LEAST_STEPS * self.samples_per_step)
        return {"budget": {"samples": samples}, "eval": {"every": self.steps_for(samples // _EVALUATIONS)}}

    def steps_for(self, samples: int) -> int:
        return math.ceil(samples / self.samples_per_step)

    @property
    def actor(self) -> Actor:
        """The policy's network, as functions of its parameters."""
        actor: Actor = self._actor
        return actor

    def fitted(self, actor: Actor) -> Self:
        """This learner, ready for a policy. It raises UsageError if it cannot train that one."""
        pytree.register(type(self))
        fitted = self.model_copy()
        fitted._actor = actor
        return fitted

    def at(self, step: jax.Array) -> Self:
        """This learner as its schedules leave it after `step` steps."""
        now = self.model_copy(update={"lr": self.lr_schedule.at(self.lr, step)})
        now._moving = step >= self.steps_for(self.hold)
        return now

    def init(self, parameters: Any, key: jax.Array) -> Any:
        """The first state, from the policy's parameters."""
        return State(self.trainable(parameters))

    @abstractmethod
    def explore(self, state: Any) -> Exploration:
        """How to act around the policy's outputs in the next step."""

    @abstractmethod
    def update(self, state: Any, batch: Transitions, key: jax.Array, count: jax.Array) -> tuple[Any, Metrics]:
        """The method's own rule. Observations are standardised, and `count` is the calls before this one."""

    def optimizer(self) -> Any:
        """An optax transformation, without its learning rate."""
        return optax.scale_by_adam()

    def trainable(self, parameters: Any) -> Trained:
        return Trained(parameters, self.optimizer().init(parameters))

    def descend(self, trained: Trained, gradient: Any, policy: bool = False) -> Trained:
        """One step of the optimiser. What is part of the `policy` waits for `hold`."""
        change, moments = self.optimizer().update(gradient, trained.moments, trained.parameters)
        lr = jnp.where(self._moving, self.lr, 0) if policy else self.lr
        return Trained(jax.tree.map(lambda x, dx: x - lr * dx, trained.parameters, change), moments)


def flattened(segment: Transitions) -> Transitions:
    """With its first two axes as one: a segment as a batch."""
    batch: Transitions = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), segment)
    return batch


def clipped(gradient: Any, limit: Any) -> Any:
    scale = jnp.minimum(1, limit / (optax.tree.norm(gradient) + 1e-6))
    return jax.tree.map(lambda x: scale * x, gradient)
