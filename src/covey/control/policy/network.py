"""What a policy asks of its network."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Network(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def matrices(self) -> Sequence[tuple[int, int]] | None:
        """The shapes that the weights are made of, where low-rank noise can use them."""

    def init(self, rng: np.random.Generator) -> NDArray[np.float32]:
        """The first weights, [size]."""

    def layers(self, weights: Any) -> Any:
        """`weights` [sets, size] in the form that a call takes. It serves a whole episode."""

    def __call__(self, layers: Any, x: Any) -> Any:
        """Outputs [n, outputs] for `x` [n, features], under n sets of layers or one. JAX gives only one.

        In NumPy, a row's bits must not depend on the rest of the batch.
        """

    def with_features(self, layers: Any, x: Any) -> tuple[Any, Any]:
        """The outputs, and what the last layer made them from."""
