"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv 1802.09477)."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from covey.evolution.deferred import jax, jnp
from covey.recipe.settings import Real, Whole
from covey.rl.ddpg import Ddpg, State
from covey.rl.learner import Metrics

if TYPE_CHECKING:
    from covey.control.segments import Transitions


class Td3(Ddpg):
    """TD3: DDPG with the lower of two critics, a smoothed target and delayed policy updates."""

    critics: ClassVar[int] = 2

    target_noise: Real = Field(0.2, ge=0)
    """Standard deviation of the noise on the target's action."""
    target_clip: Real = Field(0.5, ge=0)
    """That noise is clipped to plus or minus this."""
    delay: Whole = Field(2, ge=1, le=2**31 - 1)
    """Updates of the critics for each one of the policy."""

    def update(
        self, state: State, batch: Transitions, key: jax.Array, count: jax.Array
    ) -> tuple[State, Metrics]:
        action = self.actor.action(state.target_actor, batch.next_observation)
        noise = self.target_noise * jax.random.normal(key, action.shape)
        action = jnp.clip(action + jnp.clip(noise, -self.target_clip, self.target_clip), -1, 1)  # equation 14
        state, metrics = self.critic_step(state, batch, action)
        due = (count + 1) % self.delay == 0
        return jax.lax.cond(due, self.actor_step, lambda state, _: state, state, batch), metrics
