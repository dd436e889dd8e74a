"""Prefill and decode passes over many members' sequences, with no padding and nothing computed twice.

A pass runs on the *distinct* tokens, packed into one row. Below the first layer with an adapter, two
sequences share a token if they have the same prefix up to it. From that layer on, they must also belong to
the same member. Only attention sees the separate sequences.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from covey.llm.model.attention import KERNELS, AttentionMetadata, KVCache, Routing
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.multi_lora import Grouping, MultiLora

Indices = NDArray[np.int64]
_Args = tuple[Tensor, ...]
_Kwargs = dict[str, object]


@dataclass(eq=False)
class SequenceState:
    """One sequence's tokens, and how many of them are in the KV cache."""

    member: int
    tokens: list[int]
    logits_from: int  # the first position whose logits are needed
    band: int  # `Rope.band` of the prompt
    slot: int = 0  # in the KV cache
    # Each cached position has an id. Sequences with the same id have the same tokens up to that position.
    prefix_ids: list[int] = field(default_factory=list)

    @property
    def uncached(self) -> int:
        return len(self.tokens) - len(self.prefix_ids)


class Logits(NamedTuple):
    """The result of a forward pass. Positions that share a packed token share their logits."""

    distinct: Tensor  # [distinct tokens, vocabulary]
    positions: list[tuple[SequenceState, int]]  # each sequence and position whose logits were needed
    rows: Tensor  # for each of `positions`, its row of `distinct`


class ModelRunner:
    """Runs forward passes for one set of members, and owns their KV cache."""

    def __init__(self, network: CausalLM, adapters: MultiLora | None) -> None:
        self.cache = KVCache()
        self._network, self._adapters = network, adapters
        self._split = min(map(network.layer_of, adapters.factors)) if adapters else len(network.layers)
        self._next_prefix_id = 0
        self._grouping: Grouping
        self._upper_to_lower: Tensor  # for each token of the upper layers, its token in the lower ones
        self._lower_to_upper: (
            Tensor  # for each token of the lower layers, one of its tokens in the upper ones
        )

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Hook the members' adapters into the model. Every pass must run inside this context."""
        with ExitStack() as hooks, torch.inference_mode(), sdpa_kernel(KERNELS):
            for name, (down, up) in self._adapters.factors.items() if self._adapters else ():
                hook = partial(self._add_adapters, down, up)
                hooks.enter_context(self._network.linears[name].module.register_forward_hook(hook))
            if 0 < self._split < len(self._network.layers):
                for index, layer in enumerate(self._network.layers[: self._split + 1]):
                    hooks.enter_context(
                        layer.register_forward_pre_hook(partial(self._select_tokens, index), with_kwargs=True)
                    )
            yield

    def prefill(self, sequences: Sequence[SequenceState], budget: int) -> Logits:
        """Read the next chunk of each prompt into the KV cache, about `budget` tokens in all.

        Each member reads its own prompt. A prompt with only one token left to read goes to `decode`.
        """
        return self._forward(sequences, max(budget // len(sequences), 1))

    def decode(self, sequences: Sequence[SequenceState]) -> Logits:
        """Run the last token of each sequence, whose earlier tokens are all in the KV cache."""
        return self._forward(sequences, 1)

    def _forward(self, sequences: Sequence[SequenceState], width: int) -> Logits:
        """Run up to `width` uncached tokens of each sequence. The KV cache must have room for them."""
        # The index of each packed token: by prefix in the lower layers, and also by member in the upper ones.
        lower: dict[tuple[int, int], int] = {}
        upper: dict[tuple[int, int], int] = {}
        entries, outputs, output_tokens = [], [], []
        for sequence in sorted(sequences, key=lambda sequence: sequence.member):
            slot, member, band, ids = sequence.slot, sequence.member, sequence.band, sequence.prefix_ids
            start, root = len(ids), -1 - band
            for column, token in enumerate(sequence.tokens[start : start + width]):
                shared = lower.setdefault((ids[-1] if ids else root, token), len(lower))
                own = upper.setdefault((member, shared), len(upper)) if self._adapters else shared
                ids.append(self._next_prefix_id + shared)
                entries.append((slot, start + column, column, shared, own, token, member, band))
                if start + column >= sequence.logits_from:
                    outputs.append((sequence, start + column))
                    output_tokens.append(own)
        self._next_prefix_id += len(lower)

        slots, positions, columns, low, high, tokens, owners, bands = np.array(entries).T
        first = np.unique(high, return_index=True)[1]
        routings = [self._routing(slots, positions, columns, high)] * len(self._network.layers)
        if self._adapters:
            self._grouping = Grouping(owners[first], self._network.device)
        if 0 < self._split < len(routings):
            routings[: self._split] = [self._routing(slots, positions, columns, low)] * self._split
            self._upper_to_lower = self._tensor(low[first])
            self._lower_to_upper = self._tensor(np.unique(low[first], return_index=True)[1])
        distinct, inverse = np.unique(np.array(output_tokens, np.int64), return_inverse=True)
        length = int(positions.max()) + 1
        self._network.rope.prepare(positions[first], bands[first])
        logits = self._network.module(
            input_ids=self._tensor(tokens[first][None]),
            position_ids=self._tensor(positions[first][None]),
            use_cache=False,
            logits_to_keep=self._tensor(distinct),
            packing=AttentionMetadata(
                self.cache, self._tensor(slots), self._tensor(positions), length, routings
            ),
        ).logits
        return Logits(logits[0], outputs, self._tensor(inverse))

    def _routing(self, slots: Indices, positions: Indices, columns: Indices, packed: Indices) -> Routing:
        _, first = np.unique(packed, return_index=True)  # each packed token attends in one of its sequences
        readers = np.unique(slots[first])
        width = int(columns.max()) + 1
        # A range of slots is read in place. With one query per slot, that is faster than copying even a few.
        if in_place := width == 1 or len(readers) > readers[-1] - readers[0]:
            readers = np.arange(readers[0], readers[-1] + 1)
        outputs = np.searchsorted(readers, slots[first]) * width + columns[first]
        queries, query_positions = np.zeros((2, len(readers) * width), np.int64)
        queries[outputs], query_positions[outputs] = packed[first], positions[first]
        return Routing(
            written=self._tensor(packed),
            readers=slice(int(readers[0]), int(readers[-1]) + 1) if in_place else self._tensor(readers),
            queries=self._tensor(queries.reshape(-1, width)),
            positions=self._tensor(query_positions.reshape(-1, width)),
            outputs=self._tensor(outputs),
        )

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(indices)).to(self._network.device)

    def _add_adapters(
        self, down: Tensor, up: Tensor, _: object, inputs: tuple[Tensor], outputs: Tensor
    ) -> None:
        assert self._adapters
        self._grouping.add(inputs[0][0], down, up, self._adapters.scale, outputs[0])

    def _select_tokens(self, layer: int, _: object, args: _Args, kwargs: _Kwargs) -> tuple[_Args, _Kwargs]:
        """The model is called on the upper layers' tokens. Give the lower layers only their distinct ones."""
        if layer in (0, self._split):
            args = (
                args[0].index_select(1, self._upper_to_lower if layer else self._lower_to_upper),
                *args[1:],
            )
        if layer < self._split and isinstance(rotation := kwargs.get("position_embeddings"), tuple):
            kwargs["position_embeddings"] = tuple(
                part.index_select(1, self._lower_to_upper) for part in rotation
            )
        return args, kwargs
