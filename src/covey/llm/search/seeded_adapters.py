"""A population of LoRA adapters as their mean and their seeds, which is all that has to be sent to vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.lora import Lora
from covey.llm.search.noise_table import NoiseTable


class FactorLayout(NamedTuple):
    """The layout of some linear modules' low-rank factors in one vector: all the downs, then all the ups."""

    names: list[str]
    rank: int
    sizes: list[int]

    @classmethod
    def of(cls, names: list[str], rank: int, network: CausalLM) -> Self:
        linears = [network.linears[name] for name in names]
        return cls(names, rank, [rank * x.inputs for x in linears] + [rank * x.outputs for x in linears])

    def split(self, vectors: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        parts = [part.unflatten(-1, (self.rank, -1)) for part in torch.split(vectors, self.sizes, -1)]
        return {name: (parts[i], parts[i + len(self.names)]) for i, name in enumerate(self.names)}


@dataclass
class SeededAdapters:
    """An `AdapterSource` for the members of a `LoraSpace`."""

    mean: Tensor
    layout: FactorLayout
    alpha: float
    dtype: torch.dtype
    seed: int
    step: int
    draws: Sequence[tuple[int, float]]  # for each member, a direction of noise and its factor
    is_finite: bool  # whether no noise could make a member overflow
    _noise: NoiseTable | None = None

    def __len__(self) -> int:
        return len(self.draws)

    def diverged(self) -> range:
        return range(0 if self.is_finite else len(self))

    def adapter(self, member: int, device: torch.device) -> Lora:
        if self._noise is None:
            self.mean, self._noise = self.mean.to(device), NoiseTable(self.seed, device)
        (direction, factor), vector = self.draws[member], torch.empty_like(self.mean, dtype=self.dtype)
        self._noise.add(self.mean, factor, (self.step, direction, 0), out=vector)
        return Lora(self.layout.split(vector), self.alpha)
