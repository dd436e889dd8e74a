"""Standard normal noise that is a pure function of (seed, step, direction, tensor) on every device."""

import copy
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from covey import seeds

# Both sizes are part of the run format: changing either changes every run.
_TABLE = 2**23
_BLOCK = 2**20


@lru_cache(1)
def _table(seed: int) -> Tensor:
    random = np.random.default_rng(seeds.entropy(seed, seeds.Stream.NOISE))
    return torch.from_numpy(random.standard_normal(_TABLE + _BLOCK, dtype=np.float32))


@lru_cache(1)
def largest_noise(seed: int) -> float:
    """Return the largest absolute value in the seed's table."""
    return float(_table(seed).abs().max())


class NoiseTable:
    """A shared noise table (Salimans et al. 2017). Each block of a tensor reads it at a random offset.

    Reading is much faster than drawing, and torch's generators give different numbers on a GPU and a CPU.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._table = _table(seed).to(device)

    def rounded(self, sigma: float) -> Self:
        """Return sigma times this noise as integers, rounded stochastically so that there is no bias."""
        random = np.random.default_rng(seeds.entropy(self._seed, seeds.Stream.NOISE, 0))
        uniform = torch.from_numpy(random.random(len(self._table), dtype=np.float32)).to(self._table.device)
        noise = copy.copy(self)
        noise._table = (sigma * self._table).add_(uniform).floor_().to(torch.int16)
        return noise

    def add(self, start: Tensor | None, scale: float, key: tuple[int, int, int], out: Tensor) -> None:
        """Set out = start + scale * noise, rounding once. `out` must be contiguous, and may be `start`."""
        targets = torch.split(out.view(-1), _BLOCK)
        sources = None if start is None else torch.split(start.reshape(-1), _BLOCK)
        offsets = seeds.entropy(self._seed, seeds.Stream.NOISE, *key).generate_state(len(targets)) % _TABLE
        for block, (target, offset) in enumerate(zip(targets, offsets.tolist(), strict=True)):
            noise = self._table[offset : offset + len(target)]
            if sources is None:
                torch.mul(noise, scale, out=target)
            else:
                torch.add(sources[block], noise, alpha=scale, out=target)
