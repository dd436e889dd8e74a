"""Attention over packed tokens, with a KV cache or a tree mask. transformers' layers call `attend`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from covey.errors import UsageError

_NAME = "covey"
_TYPED_LAYERS = ("gemma3_text", "qwen2", "qwen3", "smollm3")  # their masks follow `layer_types`
# cuDNN is left out because it plans again for each shape, and the shape changes with almost every pass.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_GROWTH = 64  # the KV cache grows by this many positions at a time


def check(config: Any, name: str) -> None:
    """Refuse a model whose attention in transformers is not what `attend` computes."""
    text = config.get_text_config()
    for part in (config, text):
        if getattr(part, "use_bidirectional_attention", False) or getattr(part, "is_causal", None) is False:
            raise UsageError(
                f"{name} has bidirectional attention, as an embedding model does, and Covey runs only causal "
                "models. Use the causal model that it was made from."
            )
    if getattr(text, "is_heterogeneous", False):
        raise UsageError(f"{name} has a per_layer_config, which Covey cannot run. Use another model.")
    for cached, masked in zip(_cached_windows(text), _masked_windows(text), strict=True):
        if (
            cached == 0
            or len({min(x or math.inf, text.max_position_embeddings) for x in (cached, masked)}) > 1
        ):
            raise UsageError(
                f"The config.json of {name} gives its layers a window that a {text.model_type} model applies "
                "only in part, so transformers would generate one thing and score another. In a copy of the "
                "model, correct or remove sliding_window, layer_types and attention_chunk_size."
            )


def install(config: Any, layers: Iterable[Any]) -> None:
    """Make a model's layers call `attend`, with the windows of the masks that transformers would make."""
    config._attn_implementation = _NAME
    if config.model_type in _TYPED_LAYERS:
        for layer, window in zip(layers, _masked_windows(config), strict=True):
            layer.self_attn.sliding_window = window


def _masked_windows(config: Any) -> list[int | None]:
    if config.model_type in _TYPED_LAYERS:
        return [config.sliding_window if x == "sliding_attention" else None for x in config.layer_types]
    return [config.sliding_window if config.model_type == "mistral" else None] * int(config.num_hidden_layers)


def _cached_windows(config: Any) -> list[int | None]:
    """Return the window that transformers' cache keeps for each layer. 0 is a window with no size."""
    sliding, chunked = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
    if not (kinds := getattr(config, "layer_types", None)):
        return [sliding or chunked] * int(config.num_hidden_layers)
    sizes = {"full_attention": None, "sliding_attention": sliding or 0}
    return [sizes.get(kind, 0) for kind in kinds]


def padded(length: int) -> int:
    """Round a length up to the number of positions that the KV cache allocates for it."""
    return -(-length // _GROWTH) * _GROWTH


def _additive(masked_out: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(masked_out, dtype=dtype).masked_fill_(masked_out, -torch.inf)


class KVCache:
    """Each layer's keys and values, [2, slots, heads, positions, width], with a slot for each sequence."""

    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}
        self._slots = self._positions = 0

    def reserve(self, slots: int, positions: int) -> None:
        if slots <= self._slots and positions <= self._positions:
            return
        rows, length = min(slots, self._slots), min(padded(positions), self._positions)
        self._slots, self._positions = slots, padded(positions)
        for index in self._layers:
            old = self._layers[index]
            self._layers[index] = self._zeros(old, old.shape[2])
            self._layers[index][:, :rows, :, :length] = old[:, :rows, :, :length]

    def layer(self, index: int, key: Tensor) -> Tensor:
        if index not in self._layers:
            self._layers[index] = self._zeros(key, key.shape[1])
        return self._layers[index]

    def move(self, sources: list[int], targets: list[int]) -> None:
        moves = [
            (source, target) for source, target in zip(sources, targets, strict=True) if source < self._slots
        ]
        if moves and self._layers:
            source, target = torch.tensor(moves, device=self._layers[0].device).T
            for layer in self._layers.values():
                layer.index_copy_(1, target, layer.index_select(1, source))
                layer.index_fill_(1, source, 0)  # as in `clear`: the sequence may yet turn out to hold NaN

    def clear(self, slot: int) -> None:
        """Zero a slot. The mask hides the values that an earlier sequence left there, but cannot hide NaN."""
        for layer in self._layers.values():
            layer[:, slot] = 0

    def _zeros(self, like: Tensor, heads: int) -> Tensor:
        return like.new_zeros(2, self._slots, heads, self._positions, like.shape[-1])


@dataclass
class Routing:
    """Maps some layers' packed tokens to sequences. Sequences with a common prefix share its tokens."""

    written: Tensor  # for each new position of each sequence, its packed token
    readers: slice | Tensor  # the slots that attend
    queries: Tensor  # [readers, width]: their packed tokens, padded
    positions: Tensor  # [readers, width]
    outputs: Tensor  # for each packed token, its index in the flattened `queries`
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, length: int, window: int | None, groups: int, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            distance = self.positions.repeat(1, groups)[:, None, :, None] - torch.arange(
                length, device=self.positions.device
            )
            masked_out = (distance < 0) | (distance >= (window or length))
            self._masks[window] = _additive(masked_out, dtype)
        return self._masks[window]


@dataclass
class AttentionMetadata:
    """What `attend` needs for one pass with a KV cache."""

    cache: KVCache
    slots: Tensor  # of each new position of each sequence
    positions: Tensor
    length: int  # of the longest sequence
    routings: list[Routing]  # by layer


@dataclass
class TreeMask:
    """The mask for packed tokens that form a tree in depth-first order. Such a pass has no KV cache."""

    positions: Tensor
    last: Tensor  # each token's last descendant, or the token itself if it has none
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            order = torch.arange(len(self.last), device=self.last.device)
            masked_out = (order[:, None] < order) | (order[:, None] > self.last)
            masked_out |= self.positions[:, None] - self.positions >= (window or len(order))
            self._masks[window] = _additive(masked_out, dtype)
        return self._masks[window]


def attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: AttentionMetadata | TreeMask,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if isinstance(packing, TreeMask):
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
        mask = packing.mask(sliding_window, query.dtype)
        return scaled_dot_product_attention(query, key, value, mask, scale=scaling).transpose(1, 2), None
    routing, cache = packing.routings[module.layer_idx], packing.cache.layer(module.layer_idx, key)
    for stored, new in zip(cache, (key, value), strict=True):
        stored[packing.slots, :, packing.positions] = new[0].transpose(0, 1).index_select(0, routing.written)
    keys, values = cache[:, routing.readers, :, : packing.length]

    # The query heads that share a key head are joined into one longer query, so that no key is repeated.
    (rows, width), heads, kv_heads = routing.queries.shape, query.shape[1], key.shape[1]
    queries = (
        query[0].transpose(0, 1)[routing.queries].transpose(1, 2).reshape(rows, kv_heads, -1, key.shape[-1])
    )
    mask = routing.mask(packing.length, sliding_window, heads // kv_heads, query.dtype)
    attended = scaled_dot_product_attention(queries, keys, values, mask, scale=scaling)
    attended = attended.reshape(rows, heads, width, -1).transpose(1, 2).reshape(rows * width, heads, -1)
    return attended.index_select(0, routing.outputs)[None], None


AttentionInterface.register(_NAME, attend)
