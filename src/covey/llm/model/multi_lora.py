"""Many members' low-rank changes to the linear modules, applied to one batch of packed tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Noise(NamedTuple):
    """Member m adds unit(features @ whitening) @ draws[m] @ basis to a module's output.

    Scaling the whitened features to a length of 1 gives every token the same amount of noise.
    """

    whitening: Tensor  # [rank, rank], in float32
    draws: Tensor  # [members, rank, directions]
    basis: Tensor  # [directions, outputs]


@dataclass(frozen=True)
class MultiLora:
    """Member m adds scale * x @ down[m].T @ up[m] to a module's output.

    Factors that all the members share have a first dimension of 1. x @ down.T is a token's *features*.
    """

    factors: Mapping[str, tuple[Tensor, Tensor]]  # down [members, rank, inputs], up [members, rank, outputs]
    scale: float
    noise: Mapping[str, Noise] = field(default_factory=dict)  # only on shared factors, in the model's order

    def differing(self) -> list[str]:
        """Return the modules in which the members differ."""
        return [name for name, (_, up) in self.factors.items() if len(up) > 1 or name in self.noise]


class Grouping:
    """Arranges packed tokens, sorted by member, as [members, tokens] for batched matrix products."""

    def __init__(self, owners: NDArray[np.int64], device: torch.device) -> None:
        members = np.unique(owners)
        # A slice of the factors is a view and a selection is a copy, so a few idle members cost less.
        if 3 * len(members) > members[-1] - members[0]:
            members = np.arange(members[0], members[-1] + 1)
            self._members: slice | Tensor = slice(int(members[0]), int(members[-1]) + 1)
        else:
            self._members = torch.from_numpy(members).to(device)
        starts = np.searchsorted(owners, members)
        row = np.searchsorted(members, owners)
        column = np.arange(len(owners)) - starts[row]
        self._shape = (len(members), int(column.max()) + 1, -1)
        self._ragged = None
        if len(owners) < self._shape[0] * self._shape[1]:
            places = row * self._shape[1] + column
            tokens = np.zeros(self._shape[0] * self._shape[1], np.int64)
            tokens[places] = np.arange(len(owners))
            self._ragged = torch.from_numpy(tokens).to(device), torch.from_numpy(places).to(device)

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each token's row by its member's matrix."""
        return self._by_token(self._by_member(rows) @ matrices[self._members])

    def add(self, inputs: Tensor, down: Tensor, up: Tensor, scale: float, outputs: Tensor) -> None:
        """Add the change that each token's member makes to `outputs`, which is [tokens, features]."""
        features, up = self._by_member(inputs) @ down[self._members].mT, up[self._members]
        if self._ragged is None:
            outputs.view(self._shape).baddbmm_(features, up, alpha=scale)
        else:
            outputs.add_(self._by_token(features @ up), alpha=scale)

    def _by_member(self, rows: Tensor) -> Tensor:
        return (rows if self._ragged is None else rows.index_select(0, self._ragged[0])).reshape(self._shape)

    def _by_token(self, grouped: Tensor) -> Tensor:
        rows = grouped.flatten(0, 1)
        return rows if self._ragged is None else rows.index_select(0, self._ragged[1])
