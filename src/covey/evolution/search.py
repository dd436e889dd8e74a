"""A strategy and its state, compiled for use from the host: NumPy in, NumPy out."""

import copy
from collections.abc import Iterable
from typing import Self

import jax
import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.evolution.strategy import State, Strategy
from covey.run.protocols import Arrays


class Search:
    """Immutable: `told` and `restored` return a new one."""

    def __init__(self, strategy: Strategy, mean: NDArray[np.float32], seed: int) -> None:
        key = seeds.entropy(seed, seeds.Stream.NOISE).generate_state(2)
        # The episodes run on the host, so a GPU would only add transfers and another rounding.
        self._device = jax.devices("cpu")[0]
        # Fitness stays float64: in float32, rewards near a million that differ by 0.01 would tie.
        with jax.enable_x64(True), jax.default_device(self._device):
            self._state: State = jax.device_put(jax.jit(strategy.init)(mean, key), self._device)
            # Compiled now, so that a run's clock counts only training.
            self._member = jax.jit(strategy.member).lower(self._state, np.uint32(0)).compile()
            self._tell = jax.jit(strategy.tell).lower(self._state, np.zeros(strategy.population)).compile()

    @property
    def mean(self) -> NDArray[np.float32]:
        return np.asarray(self._state.mean)

    def members(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """One at a time, so that a member's bits cannot depend on its neighbours."""
        return np.stack([np.asarray(self._member(self._state, np.uint32(i))) for i in ids])

    def told(self, fitness: NDArray[np.float64]) -> Self:
        with jax.enable_x64(True):
            return self._with(self._tell(self._state, fitness))

    def arrays(self) -> Arrays:
        return {name: np.asarray(leaf) for name, leaf in self._leaves().items()}

    def restored(self, arrays: Arrays) -> Self:
        state = jax.tree.unflatten(jax.tree.structure(self._state), [arrays[name] for name in self._leaves()])
        with jax.enable_x64(True):
            return self._with(jax.device_put(state, self._device))

    def _leaves(self) -> dict[str, jax.Array]:
        leaves = jax.tree.leaves_with_path(self._state)
        return {f"search.{jax.tree_util.keystr(path, simple=True, separator='.')}": x for path, x in leaves}

    def _with(self, state: State) -> Self:
        search = copy.copy(self)
        search._state = state
        return search
