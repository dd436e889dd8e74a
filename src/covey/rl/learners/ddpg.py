"""Deep deterministic policy gradient (Lillicrap et al. 2016, arXiv 1509.02971), with Gaussian noise."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import Field

from covey.evolution.strategy import LearningRate
from covey.lazy import jax
from covey.recipe.settings import Real
from covey.rl.learner import Metrics, Trained
from covey.rl.learners.advantages import td_target
from covey.rl.learners.off_policy import ActorCritic

if TYPE_CHECKING:
    from covey.control.rollout.types import Transitions


class DdpgState(NamedTuple):
    actor: Trained
    critics: Trained
    target_actor: Any
    target_critics: Any


class Ddpg(ActorCritic):
    """DDPG: a deterministic policy trained against a learnt critic of continuous actions."""

    critics: ClassVar[int] = 1

    lr: LearningRate = 1e-3
    noise: Real = Field(0.1, ge=0)
    """The standard deviation of the exploration noise on actions, whose range is [-1, 1]."""

    def init(self, parameters: Any, key: jax.Array) -> DdpgState:
        critics = self.new_critics(key)
        return DdpgState(self.trainable(parameters), critics, parameters, critics.parameters)

    def explore(self, state: DdpgState) -> Any:
        return self.actor.greedy(noise=self.noise)

    def update(
        self, state: DdpgState, batch: Transitions, key: jax.Array, count: jax.Array
    ) -> tuple[DdpgState, Metrics]:
        action = self.next_action(state.target_actor, batch.next_observation, key)
        state, metrics = self.critic_step(state, batch, action)
        return self.when_due(count, self.actor_step, state, batch), metrics

    def next_action(self, target_actor: Any, observation: jax.Array, key: jax.Array) -> jax.Array:
        return self.actor.action(target_actor, observation)

    def when_due(
        self, count: jax.Array, step: Callable[..., DdpgState], state: DdpgState, batch: Transitions
    ) -> DdpgState:
        return step(state, batch)

    def critic_step(
        self, state: DdpgState, batch: Transitions, next_action: jax.Array
    ) -> tuple[DdpgState, Metrics]:
        next_value = self.values(state.target_critics, batch.next_observation, next_action).min(axis=0)
        critics, metrics = self.update_critics(
            state.critics, batch, td_target(batch, next_value, self.discount)
        )
        return state._replace(critics=critics), metrics

    def actor_step(self, state: DdpgState, batch: Transitions) -> DdpgState:
        """Update the actor by equation 6, and then both target networks."""

        def loss(parameters: Any) -> jax.Array:
            action = self.actor.action(parameters, batch.observation)
            return -self.values(state.critics.parameters[:1], batch.observation, action).mean()

        actor = self.descend(state.actor, jax.grad(loss)(state.actor.parameters), policy=True)
        targets = (
            self.polyak_update(state.target_actor, actor),
            self.polyak_update(state.target_critics, state.critics),
        )
        return DdpgState(actor, state.critics, *targets)
