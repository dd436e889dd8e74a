"""A convolutional network with virtual batch normalisation (Salimans et al. 2017, section 2.2).

Each set of weights is normalised by the statistics of its own pass over one frozen reference batch. The
statistics are folded into the matrices and biases, so acting is a plain forward pass.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from covey.control.envs.spaces import Image
from covey.control.policy.mlp import fill
from covey.control.policy.network import Rowwise
from covey.errors import UsageError

Filters = tuple[tuple[int, int, int], ...]  # (filters, kernel, stride) for each convolution
Layer = tuple[Any, Any]  # a matrix [inputs, outputs] and a bias

EPSILON = 1e-5  # added to each variance
_CACHE_NUMBERS = 2**18  # numbers that fit a core's cache


def default_filters(image: Image) -> Filters:
    side = min(image.height, image.width)
    if side >= 48:
        return (16, 8, 4), (32, 4, 2)  # the 2013 DQN's layers, which Salimans et al. use
    return ((16, 4, 2), (32, 3, 2)) if side >= 16 else ((16, min(3, side), 1),)


class Convolution(NamedTuple):
    """One convolution without padding. Its output is [height, width, filters]."""

    source: Image
    filters: int
    kernel: int
    stride: int

    @property
    def result(self) -> Image:
        height, width = ((side - self.kernel) // self.stride + 1 for side in self.source[1:3])
        return Image(1, height, width, self.filters)

    @property
    def inputs(self) -> int:
        """The number of values in a patch, which is laid out as [planes, kernel, kernel, channels]."""
        return self.source.planes * self.kernel**2 * self.source.channels

    def patches(self, x: Any) -> Any:
        """Return the patches as [images * positions, inputs], which makes the convolution one product."""
        run, index = _gather(self)
        # No index is out of range, and "clip" spares NumPy and JAX their checks.
        runs = x.reshape(-1, math.prod(self.source) // run, run).take(index, axis=1, mode="clip")
        return runs.reshape(-1, self.inputs)


@cache
def _gather(layer: Convolution) -> tuple[int, NDArray[np.intp]]:
    """Index the patches in runs of adjacent values, which are much quicker to copy than single values."""
    source, step = layer.source, math.gcd(layer.kernel, layer.stride, layer.source.width)
    runs = np.arange(math.prod(source[:3]) // step).reshape(source.planes, source.height, -1)
    windows = sliding_window_view(runs, (layer.kernel, layer.kernel // step), axis=(1, 2))
    strided = windows[:, :: layer.stride, :: layer.stride // step]
    return step * source.channels, strided.transpose(1, 2, 0, 3, 4).ravel()


def _mean(x: Any) -> Any:
    """Average over images and then over positions, because one long float32 sum drifts and is slower."""
    return x.mean(axis=0).mean(axis=0)


class Conv(Rowwise):
    """The weights are stored layer by layer: the [inputs, outputs] matrix, the bias, then the gain minus one.

    The last layer is not normalised, and has no gain.
    """

    def __init__(
        self,
        image: Image,
        filters: Filters,
        widths: Sequence[int],
        activation: str,
        bias: bool,
        reference: NDArray[Any] | None,
    ) -> None:
        """`widths` are the dense layers' output sizes. `size` and `init` work without a `reference`."""
        self.activation, self._bias, self._reference = activation, bias, reference
        self.convolutions: list[Convolution] = []
        for depth, settings in enumerate(filters, start=1):
            layer = Convolution(image, *settings)
            if layer.kernel > min(image.height, image.width):
                raise UsageError(
                    f"Layer {depth} of model.conv has a kernel of {layer.kernel}, but its input is only "
                    f"{image.height} x {image.width}. Use smaller kernels or strides, or leave it out."
                )
            self.convolutions.append(layer)
            image = layer.result
        self._shapes = [(layer.inputs, layer.filters) for layer in self.convolutions]
        self._shapes += pairwise([math.prod(image), *widths])
        self.size = sum((inputs + bias + 1) * outputs for inputs, outputs in self._shapes) - widths[-1]

    @property
    def workspace(self) -> int:
        """The number of values in one image's forward pass: patches, and two copies of each output."""
        return sum(
            layer.result.height * layer.result.width * (layer.inputs + 2 * layer.filters)
            for layer in self.convolutions
        )

    @cached_property
    def _first_epsilon(self) -> float:
        """The first layer's epsilon, which is relative if `EPSILON` would swamp the images' variance."""
        assert self._reference is not None
        if self._reference.dtype.kind != "f":
            return EPSILON
        variance = float(self._reference.var(dtype=np.float64))
        return EPSILON * variance if 0 < variance < EPSILON else EPSILON

    def fan_in(self) -> NDArray[np.float32]:
        sizes = [(inputs + self._bias + 1) * outputs for inputs, outputs in self._shapes]
        return np.repeat(np.array([inputs for inputs, _ in self._shapes], np.float32), sizes)[: self.size]

    def init(self, rng: np.random.Generator) -> NDArray[np.float32]:
        weights = np.zeros(self.size, np.float32)
        for matrix, _, gain in self._split(weights):
            fill(matrix, rng, last=gain is None)
        return weights

    def layers(self, weights: Any) -> list[list[Layer]]:
        return [self._folded(one) for one in weights]

    def forward(self, layers: list[Layer], x: Any) -> tuple[Any, Any]:
        for depth, (matrix, bias) in enumerate(layers):
            hidden = self._inputs(depth, x)
            x = hidden @ matrix
            x += bias
        return x, hidden

    def _folded(self, weights: Any) -> list[Layer]:
        xp, layers = weights.__array_namespace__(), []
        x = xp.asarray(self._reference)
        images, (*hidden, last) = len(x), self._split(weights)
        # NumPy convolves a few images at a time, so that their patches stay cached.
        batches = min(images, math.ceil(images * self.workspace / _CACHE_NUMBERS)) if xp is np else 1
        for depth, (matrix, bias, gain) in enumerate(hidden):
            pieces = xp.array_split(x, batches if depth < len(self.convolutions) else 1)
            x = xp.concat([self._inputs(depth, xp.asarray(piece, np.float32)) @ matrix for piece in pieces])
            x = x.reshape(images, -1, matrix.shape[1])
            mean = _mean(x)
            x -= mean
            scale = (1 + gain) / xp.sqrt(_mean(x * x) + (EPSILON if depth else self._first_epsilon))
            layers.append((matrix * scale, bias - mean * scale))
            x *= scale
            x += bias
        return [*layers, last[:2]]

    def _inputs(self, depth: int, x: Any) -> Any:
        """Turn the previous layer's output into the matrix that layer `depth` multiplies."""
        xp, convolutions = x.__array_namespace__(), self.convolutions
        if depth:
            x = xp.tanh(x) if depth > len(convolutions) and self.activation == "tanh" else xp.maximum(x, 0)
        if depth < len(convolutions):
            return convolutions[depth].patches(x)
        return x.reshape(-1, self._shapes[depth][0])

    def _split(self, weights: Any) -> Iterator[tuple[Any, Any, Any]]:
        start = 0
        for depth, (inputs, outputs) in enumerate(self._shapes, start=1):
            normalised = depth < len(self._shapes)
            end = start + (inputs + self._bias + normalised) * outputs
            block, start = weights[start:end].reshape(-1, outputs), end
            bias = block[inputs] if self._bias else np.zeros(outputs, np.float32)
            yield block[:inputs], bias, block[-1] if normalised else None
