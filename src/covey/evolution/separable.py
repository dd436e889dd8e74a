"""The base of CEM, SNES and PGPE: a Gaussian with a standard deviation for each weight, in `state.own`."""

from __future__ import annotations

from covey.evolution.blockwise import blockwise
from covey.evolution.strategy import State, Strategy
from covey.lazy import jax, jnp


class Separable(Strategy):
    """A strategy that adapts a sigma for each weight."""

    def init(self, mean: jax.Array, key: jax.Array) -> State:
        return super().init(mean, key)._replace(own=jnp.full_like(mean, self.sigma))

    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        offset: jax.Array = state.own * self.noise(state, member_id)
        return state.mean + offset

    def spread(self, state: State) -> jax.Array:
        return jnp.sqrt(jnp.mean(state.own**2))

    def moments(self, state: State, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Sum `first` times the noise, and `second` times its square, over the directions."""

        def term(directions: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
            noise = jax.vmap(self.deviation, (None, 0, None))(state, directions, state.own)
            return weights[:, 0] @ noise, weights[:, 1] @ noise**2

        weights = jnp.stack([first, second], axis=1).astype(state.mean.dtype)
        shift, square = blockwise(term, jnp.arange(len(weights)), weights, state.mean.size)
        return shift, square
