"""Networks that the host runs one row at a time, because a batch would share no work among its rows."""

from abc import ABC, abstractmethod
from itertools import cycle
from typing import Any

import numpy as np


class Rowwise(ABC):
    """Its layers are a list with an entry for each set of weights, so dropping a set costs nothing."""

    matrices = None

    @abstractmethod
    def layers(self, weights: Any) -> list[Any]: ...

    @abstractmethod
    def forward(self, layers: Any, x: Any) -> Any:
        """Outputs [n, outputs] for `x` [n, features], under one entry of the list."""

    def __call__(self, layers: list[Any], x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            (only,) = layers
            return self.forward(only, x)
        return np.concatenate([self.forward(own, row) for row, own in zip(x[:, None], cycle(layers))])
