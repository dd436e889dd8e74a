"""Action heads, which turn a network's outputs into actions that the environment accepts, in NumPy or JAX.

A head works in two stages. `choose` gives an action in the head's own units, where RL can add noise, and
`emit` converts that choice to the environment's units.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.control.envs.spaces import Space
from covey.errors import UsageError

# A large bound, such as 1e10 or the largest float, often means "unbounded". Scaling actions by such a bound
# would swamp the search.
_LARGE, _HUGE = 1e9, 1e18
_MAX_BOUND_RATIO = 1000  # the largest ratio between two large bounds of a real range


def _bounded(low: NDArray[Any], high: NDArray[Any]) -> NDArray[np.bool_]:
    """Tell real ranges, such as [0, 2.4e9] and [1e9, 1e10], from stand-ins, such as [0, 1e9] and ±2**31."""
    near, far = np.sort(abs(np.array([low, high], np.float64)), axis=0).clip(1, _HUGE)
    powers = np.array([np.log10(far), np.log2(far)])
    is_round = (abs(powers - np.rint(powers)) < 1e-4).any(axis=0)
    asymmetric = (far / _MAX_BOUND_RATIO < near) & ((low > 0) | (high < 0) | (near < 0.999 * far))
    return np.asarray((far < _LARGE) | ((far < _HUGE) & (asymmetric | ~is_round)))


class Continuous:
    """Maps outputs in [-1, 1] onto each bounded range. An unbounded action is only clipped."""

    def __init__(self, space: Space, squash: bool) -> None:
        self.space, self.outputs = space, space.elements
        self.integer = np.dtype(space.dtype).kind != "f"
        # Clipping comes last and in the action's own precision, so rounding cannot leave the space.
        self.precision = np.dtype(np.float32 if space.dtype == "float32" else np.float64)
        self.low, self.high = np.array(space.low, self.precision), np.array(space.high, self.precision)
        self.bounded = _bounded(self.low, self.high)
        low, high = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.scale = (high - low) / 2
        self.centre = np.clip((high + low) / 2, self.low, self.high)
        self.squash = squash
        # `emit` runs at every step, so in the usual cases it skips the scaling and clips by a scalar.
        self._scaled = self.precision != np.float32 or (self.scale != 1).any() or self.centre.any()
        self._low, self._high = (b[0, ...] if (b == b[0]).all() else b for b in (self.low, self.high))
        self._dtype, self._shape = np.dtype(space.dtype), (-1, *space.shape)
        self._device_dtype = np.dtype(space.dtype.replace("64", "32"))  # JAX warns about a 64-bit type

    def __call__(self, outputs: Any) -> Any:
        return self.emit(self.choose(outputs))

    def choose(self, outputs: Any) -> Any:
        if not self.squash:
            return outputs
        xp = outputs.__array_namespace__()
        return xp.where(self.bounded, xp.tanh(outputs), outputs)

    def emit(self, actions: Any) -> Any:
        xp = actions.__array_namespace__()
        if self._scaled:
            actions = actions * self.scale + self.centre
        if self.integer:
            actions = xp.rint(actions)
        actions = xp.minimum(xp.maximum(actions, self._low), self._high)
        return xp.asarray(actions, self._dtype if xp is np else self._device_dtype).reshape(self._shape)


class Choice:
    """Gives each element of the action the value whose output is largest."""

    def __init__(self, space: Space, choices: list[NDArray[Any]]) -> None:
        self.space = space
        self.counts = counts = np.array([len(values) for values in choices])
        self.outputs = int(counts.sum())
        self.values = np.concatenate(choices).astype(space.dtype)
        self.firsts = np.cumsum(counts) - counts
        # `columns` is [elements, most choices]. A short row repeats its last output, which is safe because
        # argmax takes the first of equal values.
        self.options = np.arange(counts.max())
        self.columns = self.firsts[:, None] + np.minimum(self.options, counts[:, None] - 1)

    def __call__(self, outputs: Any) -> Any:
        return self.emit(self.choose(outputs))

    def choose(self, outputs: Any) -> Any:
        return outputs.take(self.columns, axis=1).argmax(axis=2)

    def emit(self, picked: Any) -> Any:
        values = picked.__array_namespace__().asarray(self.values)
        return values[picked + self.firsts].reshape(-1, *self.space.shape)


class Binary:
    """Turns on each element of the action whose output is positive."""

    def __init__(self, space: Space) -> None:
        self.space, self.outputs = space, space.elements

    def __call__(self, outputs: Any) -> Any:
        return self.emit(self.choose(outputs))

    def choose(self, outputs: Any) -> Any:
        return outputs > 0

    def emit(self, on: Any) -> Any:
        return on.astype(self.space.dtype).reshape(-1, *self.space.shape)


Head = Continuous | Choice | Binary


def make_head(space: Space, squash: bool, bins: int) -> Head:
    if space.kind == "Box":
        continuous = Continuous(space, squash)
        if not bins:
            return continuous
        if continuous.bounded.all():
            fit: Callable[[Any], Any] = np.rint if continuous.integer else np.asarray
            ranges = zip(space.low, space.high, strict=True)
            return Choice(space, [fit(np.linspace(low, high, bins)) for low, high in ranges])
    if bins:
        raise UsageError(f"model.bins needs bounded Box actions, and these are {space}. Set model.bins = 0.")
    if space.counts:
        return Choice(space, [s + np.arange(n) for s, n in zip(space.starts, space.counts, strict=True)])
    return Binary(space)
