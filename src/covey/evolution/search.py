"""A strategy and its state, compiled for the host. Arguments and results are NumPy arrays."""

import copy
import math
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.evolution import leaves
from covey.evolution.strategy import State, Strategy
from covey.run.protocols import Arrays

_BLOCK_WEIGHTS = 2**14  # weights per call: enough to hide the dispatch, with little waste on padding


def first_state(strategy: Strategy, mean: NDArray[np.float32], seed: int) -> State:
    state: State = jax.jit(strategy.init)(mean, seeds.entropy(seed, seeds.Stream.NOISE).generate_state(2))
    return state


class Placed:
    """A strategy's state on its devices. It is immutable: each change returns a new object."""

    def __init__(self, state: State, place: Any) -> None:
        self._place = place
        self._state: State = jax.device_put(state, place)

    @property
    def mean(self) -> NDArray[np.float32]:
        return np.asarray(self._state.mean)

    def arrays(self) -> Arrays:
        return leaves.named(self._state, "search")

    def restored(self, arrays: Arrays) -> Self:
        with jax.enable_x64(True):
            return self._with(jax.device_put(leaves.rebuilt(self._state, arrays, "search"), self._place))

    def _with(self, state: State) -> Self:
        search = copy.copy(self)
        search._state = state
        return search


class Search(Placed):
    """Makes the members and the updates for episodes that run on the host."""

    def __init__(
        self, strategy: Strategy, mean: NDArray[np.float32], seed: int, replacing: bool = False
    ) -> None:
        self._block = int(np.clip(_BLOCK_WEIGHTS // mean.size, 1, min(strategy.population, 64)))
        # The episodes run on the host, so a GPU would only add transfers and another rounding.
        device = jax.devices("cpu")[0]
        # Fitness stays float64: in float32, rewards near a million that differ by 0.01 would tie.
        with jax.enable_x64(True), jax.default_device(device):
            super().__init__(first_state(strategy, mean, seed), device)
            # These are compiled now, so that a run's clock counts only training.
            # Members are made one by one, so that a member's bits cannot depend on its neighbours.
            members = jax.jit(
                lambda state, ids: jax.lax.map(partial(strategy.member, state), ids).astype(mean.dtype)
            )
            self._members = members.lower(self._state, np.zeros(self._block, np.uint32)).compile()
            fitness = np.zeros(strategy.population)
            replaced = [jax.ShapeDtypeStruct((len(fitness), mean.size), mean.dtype)] * replacing
            self._tell = jax.jit(strategy.tell).lower(self._state, fitness, *replaced).compile()
            self._spread = jax.jit(strategy.spread).lower(self._state).compile()

    @property
    def sigma(self) -> float:
        with jax.enable_x64(True):
            return float(self._spread(self._state))

    def members(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        blocks = np.resize(ids.astype(np.uint32), (math.ceil(len(ids) / self._block), self._block))
        return np.concatenate([np.asarray(self._members(self._state, block)) for block in blocks])[: len(ids)]

    def told(self, fitness: NDArray[np.float64], *replaced: NDArray[np.float32]) -> Self:
        with jax.enable_x64(True):
            return self._with(self._tell(self._state, fitness, *replaced))
