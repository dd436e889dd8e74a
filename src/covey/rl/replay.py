"""The replay buffer: a ring of the latest samples, on the device."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from covey.control.rollout.types import Transitions


class Replay(NamedTuple):
    rows: Transitions
    position: Array  # where the next sample goes
    size: Array

    @classmethod
    def empty(cls, like: Transitions, capacity: int) -> Self:
        rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), like)
        return cls(rows, jnp.int32(0), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return len(self.rows.reward)

    def added(self, fresh: Transitions, count: Any = None) -> Self:
        """With the first `count` of some samples, or all of them."""
        order = jnp.arange(len(fresh.reward))
        count = len(order) if count is None else count
        kept = (order < count) & (order >= count - self.capacity)
        places = jnp.where(kept, (self.position + order) % self.capacity, self.capacity + order)
        rows = jax.tree.map(
            lambda old, new: old.at[places].set(new, mode="drop", unique_indices=True), self.rows, fresh
        )
        position = (self.position + count) % self.capacity
        return type(self)(rows, position, jnp.minimum(self.size + count, self.capacity))

    def sample(self, key: Array, count: int) -> Transitions:
        places = jax.random.randint(key, (count,), 0, self.size)
        return Transitions(*(x[places] for x in self.rows))

    def ages(self, fresh: Transitions, key: Array, shape: tuple[int, ...]) -> Array:
        """Uniformly random samples of `self.added(fresh)`, each as the number that are newer than it."""
        return jax.random.randint(key, shape, 0, jnp.minimum(self.size + len(fresh.reward), self.capacity))

    def take(self, fresh: Transitions, ages: Array) -> Transitions:
        """As if `fresh` were added. So a step only reads the buffer, and one that fails leaves it whole."""
        count = len(fresh.reward)
        recent, places = jnp.maximum(count - 1 - ages, 0), (self.position + count - 1 - ages) % self.capacity

        def pick(old: Array, new: Array) -> Any:
            return jnp.where((ages < count).reshape(-1, *[1] * (old.ndim - 1)), new[recent], old[places])

        batch: Transitions = jax.tree.map(pick, self.rows, fresh)
        return batch
