"""LongRoPE, whose frequencies depend on the text's length, for sequences of many lengths in one pass.

transformers chooses the frequencies by the longest position in a pass. When it generates a single reply, the
whole prompt is one pass and each later token is another. This module rotates every sequence as if it were
generated alone in that way. A *band* is a range of lengths that have the same frequencies.
"""

from bisect import bisect_left
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def switches(config: Any) -> list[int]:
    """Return the lengths past which the frequencies change. Dynamic scaling has none within the context."""
    parameters = getattr(config, "rope_parameters", None) or {}
    tables = [x for x in (parameters, *parameters.values()) if isinstance(x, dict)]  # one per layer type
    lengths = {x["original_max_position_embeddings"] for x in tables if x.get("rope_type") == "longrope"}
    return sorted(length for length in lengths if length < config.max_position_embeddings)


class Rope:
    """Replaces the model's rotary embedding if its frequencies depend on the length."""

    def __init__(self, decoder: Any, config: Any) -> None:
        self.switches = switches(config)
        if self.switches:
            self._rotate, decoder.rotary_emb.forward = decoder.rotary_emb.forward, self._forward

    def band(self, length: int) -> int:
        """Return the band of a prompt of this length. Prompts of different bands cannot share a token."""
        return bisect_left(self.switches, length)

    def prepare(self, positions: ArrayLike, prompt_bands: ArrayLike) -> None:
        """Set each token's band for the next pass, from its position and the band of its prompt."""
        if self.switches:
            self._bands = np.maximum(np.searchsorted(self.switches, positions, "right"), prompt_bands)

    def _forward(self, x: Tensor, position_ids: Tensor, *layer_type: str) -> tuple[Tensor, ...]:
        results: list[Tensor] = []
        for band in np.unique(self._bands):
            chosen = torch.as_tensor(self._bands == band, device=x.device)[None]
            # Appending the band's first position makes transformers choose that band's frequencies.
            first = position_ids.new_tensor([[self.switches[band - 1] if band else 0]])
            parts = self._rotate(x, torch.cat([position_ids * chosen, first], 1), *layer_type)
            parts = [part[:, :-1] for part in parts]
            results = [
                torch.where(chosen[..., None], new, old)
                for new, old in zip(parts, results or parts, strict=True)
            ]
        return tuple(results)
