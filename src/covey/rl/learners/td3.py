"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv 1802.09477)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from covey.lazy import jax, jnp
from covey.recipe.settings import Real, Whole
from covey.rl.learners.ddpg import Ddpg, DdpgState

if TYPE_CHECKING:
    from covey.control.rollout.types import Transitions


class Td3(Ddpg):
    """TD3: DDPG with the lower of two critics, a smoothed target and delayed policy updates."""

    critics: ClassVar[int] = 2

    target_noise: Real = Field(0.2, ge=0)
    """The standard deviation of the noise on the target policy's action."""
    target_clip: Real = Field(0.5, ge=0)
    """The target noise is clipped to plus or minus this value."""
    delay: Whole = Field(2, ge=1, le=2**31 - 1)
    """The number of critic updates for each update of the policy."""

    def next_action(self, target_actor: Any, observation: jax.Array, key: jax.Array) -> jax.Array:
        """Equation 14."""
        action = self.actor.action(target_actor, observation)
        noise = self.target_noise * jax.random.normal(key, action.shape)
        return jnp.clip(action + jnp.clip(noise, -self.target_clip, self.target_clip), -1, 1)

    def when_due(
        self, count: jax.Array, step: Callable[..., DdpgState], state: DdpgState, batch: Transitions
    ) -> DdpgState:
        after: DdpgState = jax.lax.cond(
            (count + 1) % self.delay == 0, step, lambda state, _: state, state, batch
        )
        return after
