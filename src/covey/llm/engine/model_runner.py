"""One forward pass for many rows of many members, with no padding and nothing computed twice.

The pass runs on the *distinct* tokens, packed in a line. Below the first searched layer, two rows share a
token if they agree up to it. From there on they must also belong to one member. Only attention sees rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from covey.llm.model.attention import KERNELS, AttentionMetadata, KVCache, Routing
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.multi_lora import Grouping, MultiLora

Indices = NDArray[np.int64]


@dataclass(eq=False)
class SequenceState:
    member: int
    tokens: list[int]
    wanted: int  # the first position whose logits are needed
    band: int  # of its prompt, for `Rope`
    slot: int = 0
    # One number for each cached position. Rows with an equal number agree up to there.
    history: list[int] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - len(self.history)


class ModelRunner:
    def __init__(self, network: CausalLM, adapters: MultiLora | None) -> None:
        self.cache = KVCache()
        self._network, self._adapters = network, adapters
        self._split = min(map(network.layer_of, adapters.factors)) if adapters else len(network.layers)
        self._numbered = 0
        self._grouping: Grouping
        self._spread: Tensor  # for each token of the upper layers, its token in the lower ones
        self._shared: Tensor  # for each token of the lower layers, one of its tokens in the upper ones

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks, torch.inference_mode(), sdpa_kernel(KERNELS):
            for name, (down, up) in self._adapters.factors.items() if self._adapters else ():
                hook = partial(self._adapt, down, up)
                hooks.enter_context(self._network.linears[name].module.register_forward_hook(hook))
            if 0 < self._split < len(self._network.layers):
                for index, layer in enumerate(self._network.layers[: self._split + 1]):
                    hooks.enter_context(
                        layer.register_forward_pre_hook(partial(self._enter, index), with_kwargs=True)
                    )
            yield

    def advance(
        self, rows: Sequence[SequenceState], width: int
    ) -> tuple[Tensor, list[tuple[SequenceState, int]], Tensor]:
        """Run up to `width` pending tokens of each row. The cache must have room.

        Returns the distinct logits, each wanted (row, position), and which of the logits belong to it.
        """
        rows = sorted(rows, key=lambda row: row.member)
        lower: dict[tuple[int, int], int] = {}
        upper: dict[tuple[int, int], int] = {}
        places, wanted, picks = [], [], []
        for row in rows:
            start, root = len(row.history), -1 - row.band
            for column, token in enumerate(row.tokens[start : start + width]):
                shared = lower.setdefault((row.history[-1] if row.history else root, token), len(lower))
                own = upper.setdefault((row.member, shared), len(upper)) if self._adapters else shared
                row.history.append(self._numbered + shared)
                places.append((row.slot, start + column, column, shared, own, token, row.member, row.band))
                if start + column >= row.wanted:
                    wanted.append((row, start + column))
                    picks.append(own)
        self._numbered += len(lower)

        slots, positions, columns, low, high, tokens, owners, bands = np.array(places).T
        first = np.unique(high, return_index=True)[1]
        routings = [self._routing(slots, positions, columns, high)] * len(self._network.layers)
        if self._adapters:
            self._grouping = Grouping(owners[first], self._network.device)
        if 0 < self._split < len(routings):
            routings[: self._split] = [self._routing(slots, positions, columns, low)] * self._split
            self._spread = self._tensor(low[first])
            self._shared = self._tensor(np.unique(low[first], return_index=True)[1])
        distinct, inverse = np.unique(np.array(picks, np.int64), return_inverse=True)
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
        return logits[0], wanted, self._tensor(inverse)

    def _routing(self, slots: Indices, positions: Indices, columns: Indices, packed: Indices) -> Routing:
        _, first = np.unique(packed, return_index=True)  # each packed token attends in one of its rows
        readers = np.unique(slots[first])
        width = int(columns.max()) + 1
        # A range of slots is read in place. For one query a row, that beats copying even a few of them.
        if in_place := width == 1 or len(readers) > readers[-1] - readers[0]:
            readers = np.arange(readers[0], readers[-1] + 1)
        answers = np.searchsorted(readers, slots[first]) * width + columns[first]
        queries, at = np.zeros((2, len(readers) * width), np.int64)
        queries[answers], at[answers] = packed[first], positions[first]
        return Routing(
            written=self._tensor(packed),
            readers=slice(int(readers[0]), int(readers[-1]) + 1) if in_place else self._tensor(readers),
            queries=self._tensor(queries.reshape(-1, width)),
            positions=self._tensor(at.reshape(-1, width)),
            answers=self._tensor(answers),
        )

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(indices)).to(self._network.device)

    def _adapt(self, down: Tensor, up: Tensor, _: Any, inputs: tuple[Tensor], outputs: Tensor) -> None:
        assert self._adapters
        self._grouping.add(inputs[0][0], down, up, self._adapters.scale, outputs[0])

    def _enter(self, layer: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model is called on the upper layers' tokens. Narrow those for the lower layers alone."""
        if layer in (0, self._split):
            args = (args[0].index_select(1, self._spread if layer else self._shared), *args[1:])
        if layer < self._split and (rotation := kwargs.get("position_embeddings")):
            kwargs["position_embeddings"] = tuple(part.index_select(1, self._shared) for part in rotation)
        return args, kwargs
