"""Deep Q-learning (Mnih et al. 2015), with the double target (van Hasselt et al. 2016, arXiv 1509.06461)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from pydantic import Field

from covey.errors import UsageError
from covey.evolution.strategy import LearningRate
from covey.lazy import jax, jnp, optax
from covey.recipe.settings import Real, Whole
from covey.rl.learner import Band, Batch, GradientLimit, Metrics, Rollout, Trained, clipped
from covey.rl.learners.advantages import td_target
from covey.rl.learners.off_policy import CRITICS_BAND, Capacity, ReplayLearner

if TYPE_CHECKING:
    from covey.control.rollout.types import Transitions
    from covey.rl.networks import Actor


class DqnState(NamedTuple):
    actor: Trained  # its outputs are the values of the actions
    target: Any


class Dqn(ReplayLearner):
    """Double DQN: learns each discrete action's value, and takes the best."""

    # The policy is its own critic, so holding it would stop all learning.
    tuning_defaults: ClassVar[dict[str, Any]] = {"random_warmup": False, "epsilon": 0.1}
    default_samples: ClassVar[int] = 100_000
    samples_per_update: ClassVar[int] = 2

    rollout: Rollout = 256
    lr: LearningRate = 1e-3
    batch: Batch = 64
    buffer: Capacity = 100_000
    epsilon: Real = Field(1.0, ge=0, le=1)
    """The initial probability of a random action."""
    final_epsilon: Real = Field(0.04, ge=0, le=1)
    """The value that epsilon falls to, if epsilon starts higher."""
    epsilon_samples: Whole = Field(16_384, ge=1, le=2**31 - 1)
    """The number of samples over which epsilon falls linearly."""
    target_every: Whole = Field(128, ge=1, le=2**31 - 1)
    """The number of gradient updates between two copies of the network to the target network."""
    error_clip: Real = Field(1.0, gt=0)
    """The error beyond which the Huber loss is linear. Below the size of the values, it gives rare events,
    such as the end of a long episode, too little weight.
    """
    max_grad_norm: GradientLimit = 10.0

    @property
    def ordinary_rewards(self) -> Band:
        return CRITICS_BAND

    def fitted(self, actor: Actor) -> Self:
        actions, bins = actor.policy.architecture.actions, actor.policy.architecture.bins
        if actions.elements == 1 and (actions.counts or bins):
            return super().fitted(actor)
        others = '"sac", "td3", "ddpg", "ppo" or "a2c"' if actions.kind == "Box" else '"ppo" or "a2c"'
        if actions.kind == "Box" and actions.elements == 1:
            others += ", or cut the range into choices with model.bins = 9"
        raise UsageError(
            f'method.name = "{self.name}" needs one discrete action, and this task\'s are {actions}. '
            f"Use {others}."
        )

    def at(self, step: jax.Array) -> Self:
        left = jnp.maximum(1 - step / float(self.steps_for(self.epsilon_samples)), 0)
        final = jnp.minimum(self.final_epsilon, self.epsilon)
        return super().at(step).model_copy(update={"epsilon": final + left * (self.epsilon - final)})

    def init(self, parameters: Any, key: jax.Array) -> DqnState:
        return DqnState(self.trainable(parameters), parameters)

    def explore(self, state: DqnState) -> Any:
        return self.actor.greedy(self.epsilon)

    def update(
        self, state: DqnState, batch: Transitions, key: jax.Array, count: jax.Array
    ) -> tuple[DqnState, Metrics]:
        def value(parameters: Any, observation: jax.Array, action: jax.Array) -> jax.Array:
            values = self.actor(parameters, observation)
            return jnp.where(action == jnp.arange(values.shape[1]), values, 0).sum(axis=1)

        def loss(parameters: Any) -> jax.Array:
            values = value(parameters, batch.observation, batch.action)
            error: jax.Array = optax.huber_loss(values, target, delta=self.error_clip)
            return error.mean()

        online = state.actor.parameters
        frozen = optax.periodic_update(online, state.target, count, self.target_every)
        # One network picks the action and the other values it. A single one would pick its own errors.
        best = self.actor(online, batch.next_observation).argmax(axis=1, keepdims=True)
        target = td_target(batch, value(frozen, batch.next_observation, best), self.discount)
        error, gradient = jax.value_and_grad(loss)(online)
        actor = self.descend(state.actor, clipped(gradient, self.max_grad_norm), policy=True)
        return DqnState(actor, frozen), {
            "critic_loss": error,
            "value": target.mean(),
            "epsilon": self.epsilon,
        }
