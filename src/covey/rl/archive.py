"""A run's replay buffer, saved in blocks so that a checkpoint writes only the samples that are new."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from covey.control.segments import Transitions
from covey.rl.replay import Replay
from covey.run.protocols import Arrays, Blocks

_BLOCK_BYTES, _MOST_BLOCKS = 2**22, 256


def row_bytes(like: Transitions) -> int:
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in like)


class Archive:
    """Sample number n, counted over the whole run, lies at n modulo the capacity."""

    def __init__(self, like: Transitions, capacity: int, place: Any) -> None:
        self._place, self._capacity, self._total = place, capacity, 0
        self._rows = min(capacity, max(1, _BLOCK_BYTES // row_bytes(like), capacity // _MOST_BLOCKS))
        self.replay: Replay = jax.jit(partial(Replay.empty, like, capacity), out_shardings=place)()
        add = jax.jit(Replay.added, in_shardings=place, out_shardings=place, donate_argnums=0)
        self._add = add.lower(self.replay, like).compile()

    def add(self, fresh: Transitions) -> None:
        self.replay, self._total = self._add(self.replay, fresh), self._total + len(fresh.reward)

    def arrays(self) -> Arrays:
        return {"replay.total": np.array(self._total)}

    def blocks(self) -> Blocks:
        return {f"replay-{start}-{end}": partial(self._block, start, end) for start, end in self._spans()}

    def restore(self, arrays: Arrays) -> None:
        self._total, capacity = int(arrays["replay.total"]), self._capacity
        rows = Transitions(*(np.zeros(x.shape, x.dtype) for x in self.replay.rows))
        del self.replay  # before its successor takes as much memory
        for start, end in self._spans():
            for name, column in rows._asdict().items():
                column[np.arange(start, end) % capacity] = arrays.pop(f"replay.{start}.{name}")
        counters: Any = np.array([self._total % capacity, min(self._total, capacity)], np.int32)
        self.replay = jax.device_put(Replay(rows, *counters), self._place)

    def _spans(self) -> list[tuple[int, int]]:
        oldest = max(self._total - self._capacity, 0)
        starts = range(oldest - oldest % self._rows, self._total, self._rows)
        return [(max(start, oldest), min(start + self._rows, self._total)) for start in starts]

    def _block(self, start: int, end: int) -> Arrays:
        # Always a whole block's rows, so that this compiles once.
        places = (start + np.arange(self._rows)) % self._capacity
        rows = _take(self.replay.rows, places.astype(np.int32))._asdict()
        return {f"replay.{start}.{name}": np.asarray(x)[: end - start] for name, x in rows.items()}


@jax.jit
def _take(rows: Transitions, places: Any) -> Any:
    return jax.tree.map(lambda x: x[places], rows)
