"""Standard normal noise, a pure function of (seed, step, direction, tensor), and the same on any device."""

import copy
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from covey import seeds

# Both are part of the run format: changing one changes every run.
_TABLE = 2**23
_BLOCK = 2**20


@lru_cache(1)
def _table(seed: int) -> Tensor:
    random = np.random.default_rng(seeds.entropy(seed, seeds.Stream.NOISE))
    return torch.from_numpy(random.standard_normal(_TABLE + _BLOCK, dtype=np.float32))


class NoiseTable:
    """Each block of a tensor's noise is a stretch of one table, at its own random offset.

    As in Salimans et al. 2017. Reading is far quicker than drawing, and torch's generators give other
    numbers on a GPU than on a CPU.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._table = _table(seed).to(device)

    def rounded(self, sigma: float) -> Self:
        """Sigma times this noise, as integers: each is rounded up or down by chance, and so without bias."""
        random = np.random.default_rng(seeds.entropy(self._seed, seeds.Stream.NOISE, 0))
        chance = torch.from_numpy(random.random(len(self._table), dtype=np.float32)).to(self._table.device)
        noise = copy.copy(self)
        noise._table = (sigma * self._table).add_(chance).floor_().to(torch.int16)
        return noise

    def add(self, start: Tensor | None, scale: float, key: tuple[int, int, int], out: Tensor) -> None:
        """out = start + scale * noise, rounded once. `out` is contiguous, and may be `start`."""
        targets = torch.split(out.view(-1), _BLOCK)
        sources = None if start is None else torch.split(start.reshape(-1), _BLOCK)
        offsets = seeds.entropy(self._seed, seeds.Stream.NOISE, *key).generate_state(len(targets)) % _TABLE
        for block, (target, offset) in enumerate(zip(targets, offsets.tolist(), strict=True)):
            noise = self._table[offset : offset + len(target)]
            if sources is None:
                torch.mul(noise, scale, out=target)
            else:
                torch.add(sources[block], noise, alpha=scale, out=target)
