"""A linear map, or a multilayer perceptron."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from covey.control.policy.network import Network

Layer = tuple[Any, Any | None]  # matrices [..., inputs, outputs] and biases [..., outputs]

_OUTPUT_GAIN = 0.01

# A recipe can choose the first two. The others come with imported policies, and have PyTorch's constants.
Activation = Literal["tanh", "relu", "leaky_relu", "elu", "silu"]
_ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "tanh": lambda xp, x: xp.tanh(x),
    "relu": lambda xp, x: xp.maximum(x, 0),
    "leaky_relu": lambda xp, x: xp.maximum(x, 0.01 * x),
    "elu": lambda xp, x: xp.where(x > 0, x, xp.expm1(xp.where(x > 0, 0, x))),
    "silu": lambda xp, x: x * (0.5 + 0.5 * xp.tanh(0.5 * x)),  # this form of the sigmoid cannot overflow
}


def fill(matrix: NDArray[np.float32], rng: np.random.Generator, last: bool) -> None:
    """Fill `matrix` with random columns of norm 1, or with much smaller ones in the last layer."""
    matrix[:] = rng.standard_normal(matrix.shape, np.float32)
    matrix *= (_OUTPUT_GAIN if last else 1) / np.linalg.norm(matrix, axis=0)


class Mlp(Network):
    """The weights are stored layer by layer: the [inputs, outputs] matrix, then the bias as one more row.

    With `skip`, a linear map of the inputs is added to the outputs. It is stored as the last columns of the
    first layer, so that one product computes both. An `output_clip` above 0 bounds the outputs.
    """

    matrices: list[tuple[int, int]]

    def __init__(
        self, widths: Sequence[int], activation: str, bias: bool, skip: bool = False, output_clip: float = 0
    ) -> None:
        self.activation, self._bias, self._output_clip = activation, bias, output_clip
        self.matrices = [(inputs + bias, outputs) for inputs, outputs in pairwise(widths)]
        self.skip_from = widths[1] if skip and len(widths) > 2 else None  # the first column of the linear map
        if self.skip_from:
            self.matrices[0] = self.matrices[0][0], self.skip_from + widths[-1]
        self.size = sum(rows * columns for rows, columns in self.matrices)

    def init(self, rng: np.random.Generator) -> NDArray[np.float32]:
        """Return random weights, or zeros for a linear map."""
        weights = np.zeros(self.size, np.float32)
        layers = self.layers(weights) if len(self.matrices) > 1 else []
        for depth, (matrix, _) in enumerate(layers, start=1):
            fill(matrix, rng, last=depth == len(layers))
        if self.skip_from:
            layers[0][0][:, self.skip_from :] = 0
        return weights

    def layers(self, weights: Any) -> list[Layer]:
        layers: list[Layer] = []
        start = 0
        for rows, columns in self.matrices:
            block = weights[..., start : start + rows * columns].reshape(*weights.shape[:-1], rows, columns)
            layers.append((block[..., :-1, :], block[..., -1, :]) if self._bias else (block, None))
            start += rows * columns
        return layers

    def with_features(self, layers: list[Layer], x: Any) -> tuple[Any, Any]:
        xp = x.__array_namespace__()
        for depth, (matrix, bias) in enumerate(layers):
            hidden = self._activated(xp, x) if depth else x
            x = xp.vecmat(hidden, matrix)
            if bias is not None:
                x += bias
            if self.skip_from and not depth:
                x, direct = x[..., : self.skip_from], x[..., self.skip_from :]
        return self._clipped(xp, x + direct if self.skip_from else x), hidden

    def perturbed(self, layers: list[Layer], factors: list[tuple[Any, Any]], x: Any) -> Any:
        """Return the outputs under `layers` plus a low-rank change, which is applied as two thin products."""
        xp = x.__array_namespace__()
        for depth, ((matrix, bias), (left, right)) in enumerate(zip(layers, factors, strict=True)):
            x = self._activated(xp, x) if depth else x
            # Written as a sum of elementwise products, this would double XLA's time for the whole pass.
            thin = x @ left[:, : len(matrix)].T
            x = x @ matrix
            if bias is not None:  # the bias is a row whose input is always 1
                x, thin = x + bias, thin + left[:, -1]
            x += (thin[:, :, None] * right).sum(axis=1)
            if self.skip_from and not depth:
                x, direct = x[..., : self.skip_from], x[..., self.skip_from :]
        return self._clipped(xp, x + direct if self.skip_from else x)

    def _activated(self, xp: Any, x: Any) -> Any:
        return _ACTIVATIONS[self.activation](xp, x)

    def _clipped(self, xp: Any, x: Any) -> Any:
        limit = self._output_clip
        return xp.minimum(xp.maximum(x, -limit), limit) if limit else x
