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
        """Return the buffer with the first `count` of the samples added, or all of them."""
        order = jnp.arange(len(fresh.reward))
        count = len(order) if count is None else count
        kept = (order < count) & (order >= count - self.capacity)
        indices = jnp.where(kept, (self.position + order) % self.capacity, self.capacity + order)
        rows = jax.tree.map(
            lambda old, new: old.at[indices].set(new, mode="drop", unique_indices=True), self.rows, fresh
        )
        position = (self.position + count) % self.capacity
        return type(self)(rows, position, jnp.minimum(self.size + count, self.capacity))

    def sample(self, key: Array, count: int) -> Transitions:
        indices = jax.random.randint(key, (count,), 0, self.size)
        return Transitions(*(x[indices] for x in self.rows))

    def ages(self, fresh: Transitions, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw uniformly from `self.added(fresh)`. A sample's age is the number of newer samples."""
        return jax.random.randint(key, shape, 0, jnp.minimum(self.size + len(fresh.reward), self.capacity))

    def take(self, fresh: Transitions, ages: Array) -> Transitions:
        """Read as if `fresh` had been added. A step thus never writes to the buffer, and can fail safely."""
        count = len(fresh.reward)
        recent, indices = jnp.maximum(count - 1 - ages, 0), (self.position + count - 1 - ages) % self.capacity

        def pick(old: Array, new: Array) -> Any:
            return jnp.where((ages < count).reshape(-1, *[1] * (old.ndim - 1)), new[recent], old[indices])

        batch: Transitions = jax.tree.map(pick, self.rows, fresh)
        return batch
