"""A run's replay buffer, saved in blocks so that a checkpoint writes only the samples that are new."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from covey.control.rollout.types import LARGEST, Transitions
from covey.errors import UsageError
from covey.rl.replay import Replay
from covey.run.protocols import Arrays, Blocks

_BLOCK_BYTES, _MOST_BLOCKS = 2**22, 256
_SEGMENT_COPIES = 6  # in the worker, in transit, joined, on the device, masked and standardised


def row_bytes(like: Transitions) -> int:
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in like)


def check_memory(fresh: Transitions, capacity: int, total: int) -> None:
    row, samples = row_bytes(fresh), len(fresh.reward)
    has = f"and there is {total / 2**30:,.1f} GiB of memory"
    if (needed := _SEGMENT_COPIES * row * samples) > total:
        raise UsageError(
            f"A step of {samples:,} samples needs about {needed / 2**30:,.1f} GiB, {has}. "
            "Use a smaller method.envs or method.rollout."
        )
    if capacity > (fits := (total - needed) // (2 * row)):
        raise UsageError(
            f"method.buffer = {capacity:,} samples takes {capacity * row / 2**30:,.1f} GiB, twice that "
            f"while a run resumes, {has}. At most {fits:,} fit."
        )


class ReplayStore:
    """Sample number n, counted over the whole run, is stored at index n modulo the capacity."""

    def __init__(self, like: Transitions, capacity: int, placement: Any) -> None:
        self._like, self._placement, self._capacity, self.total = like, placement, capacity, 0
        self._rows = min(capacity, max(1, _BLOCK_BYTES // row_bytes(like), capacity // _MOST_BLOCKS))
        self.replay: Replay = jax.jit(partial(Replay.empty, like, capacity), out_shardings=placement)()
        add = jax.jit(Replay.added, in_shardings=placement, out_shardings=placement, donate_argnums=0)
        self._add = add.lower(self.replay, like, np.int32(0)).compile()

    def add(self, fresh: Transitions, count: int | None = None) -> None:
        """Add a batch of the size that the store was built for, or its first `count` samples."""
        count = len(fresh.reward) if count is None else count
        self.replay, self.total = self._add(self.replay, fresh, np.int32(count)), self.total + count

    def extend(self, fresh: Transitions) -> None:
        """Add any number of samples from the host, except those that are too large for a loss, or NaN."""
        following = np.where(fresh.terminated[:, None], fresh.observation, fresh.next_observation)
        fresh, size = fresh._replace(next_observation=following), len(self._like.reward)
        fits = [(abs(x) < LARGEST).all(axis=tuple(range(1, x.ndim))) for x in fresh if x.dtype.kind == "f"]
        (valid,) = np.logical_and.reduce(fits).nonzero()
        for start in range(0, len(valid), size):
            rows = valid[start : start + size]
            pairs = zip(fresh, self._like, strict=True)
            self.add(Transitions(*(x[np.resize(rows, size)].astype(to.dtype) for x, to in pairs)), len(rows))

    def arrays(self) -> Arrays:
        return {"replay.total": np.array(self.total)}

    def blocks(self) -> Blocks:
        return {f"replay-{start}-{end}": partial(self._block, start, end) for start, end in self._spans()}

    def restore(self, arrays: Arrays) -> None:
        self.total, capacity = int(arrays["replay.total"]), self._capacity
        rows = Transitions(*(np.zeros(x.shape, x.dtype) for x in self.replay.rows))
        del self.replay  # free the memory before the restored buffer is allocated
        for start, end in self._spans():
            for name, column in rows._asdict().items():
                column[np.arange(start, end) % capacity] = arrays.pop(f"replay.{start}.{name}")
        counters: Any = np.array([self.total % capacity, min(self.total, capacity)], np.int32)
        self.replay = jax.device_put(Replay(rows, *counters), self._placement)

    def _spans(self) -> list[tuple[int, int]]:
        oldest = max(self.total - self._capacity, 0)
        starts = range(oldest - oldest % self._rows, self.total, self._rows)
        return [(max(start, oldest), min(start + self._rows, self.total)) for start in starts]

    def _block(self, start: int, end: int) -> Arrays:
        # Taking a full block every time lets this compile only once.
        indices = (start + np.arange(self._rows)) % self._capacity
        rows = _take(self.replay.rows, indices.astype(np.int32))._asdict()
        return {f"replay.{start}.{name}": np.asarray(x)[: end - start] for name, x in rows.items()}


@jax.jit
def _take(rows: Transitions, indices: Any) -> Any:
    return jax.tree.map(lambda x: x[indices], rows)
