"""TD targets, advantages and reward scaling for a segment."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from covey.lazy import jax, jnp

if TYPE_CHECKING:
    from covey.control.rollout.types import Transitions

_LARGEST_REWARD = 10.0  # after scaling


def td_target(batch: Transitions, next_value: jax.Array, discount: Any) -> jax.Array:
    """Only termination stops the bootstrap: a time limit is not part of the task."""
    target: jax.Array = batch.reward + discount * jnp.where(batch.terminated, 0, next_value)
    return target


def advantages(
    segment: Transitions, value: jax.Array, next_value: jax.Array, discount: Any, trace: Any
) -> jax.Array:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv 1506.02438, equation 16)."""

    def earlier(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, over = now
        advantage = error + discount * trace * jnp.where(over, 0, later)
        return advantage, advantage

    errors, over = td_target(segment, next_value, discount) - value, segment.terminated | segment.truncated
    return jax.lax.scan(earlier, jnp.zeros_like(errors[0]), (errors, over), reverse=True)[1]


class RewardScale(NamedTuple):
    """The running spread of discounted returns, by which rewards are divided to keep values near 1."""

    returns: jax.Array  # [environments], so far in each episode
    seen: jax.Array  # a float, which cannot overflow
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def first(cls, envs: int) -> RewardScale:
        return cls(jnp.zeros(envs), *jnp.zeros(3))

    def updated(self, segment: Transitions, discount: Any) -> RewardScale:
        def add(total: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total = discount * total + now[0]
            return jnp.where(now[1], 0, total), total

        last, returns = jax.lax.scan(
            add, self.returns, (segment.reward, segment.terminated | segment.truncated)
        )
        share, shift = returns.size / (self.seen + returns.size), returns.mean() - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * returns.var()
        return RewardScale(last, self.seen + returns.size, self.mean + share * shift, variance)

    def scaled(self, reward: jax.Array) -> jax.Array:
        # Rewards far from 0 that vary little would otherwise all be clipped to one value.
        spread = jnp.maximum(jnp.sqrt(self.variance + 1e-8), 2 * abs(self.mean) / _LARGEST_REWARD)
        return jnp.clip(reward / spread, -_LARGEST_REWARD, _LARGEST_REWARD)
