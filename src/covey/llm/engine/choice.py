"""Chooses the fastest PyTorch engine whose logits equal those of the model's own forward pass.

Each candidate runs a small batch that has what could go wrong in a real one: rows of unlike length, a shared
prefix, members that differ, a prompt that is read in several passes, and a row that leaves early.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from covey.errors import UsageError
from covey.llm.engine.packed_engine import PackedEngine
from covey.llm.engine.packed_runner import PackedRunner
from covey.llm.engine.padded_engine import PaddedEngine
from covey.llm.engine.padded_runner import CacheUse, PaddedRunner
from covey.llm.engine.paged_engine import PagedEngine
from covey.llm.engine.protocol import Engine, Limits
from covey.llm.engine.sequences import Logits, SequenceState
from covey.llm.model import attention, attention_calls, hub, logit_check, survey
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.multi_lora import MultiLora
from covey.system import memory

_LENGTHS, _REPLY = (10, 3, 13), 3  # of the texts' prompts, and of what follows each

log = logging.getLogger(__name__)


def open_engine(network: CausalLM, stops: Iterable[int], limits: Limits) -> Engine:
    """Return an engine for a model that has just been loaded, and prepare the model for gradients too."""
    name = network.module.name_or_path
    with hub.quiet():
        cache = survey.survey(network, name)
        trial = _Trial(network)
        if (
            cache.only_attention
            and "position_ids" in network.arguments
            and (calls := attention_calls.find(network))
        ):
            if not attention_calls.fit_cache(calls, cache.windows, network.context):
                raise survey.generates_otherwise(name)
            if _try_packing(network, calls, trial):
                # LongRoPE's bands are chosen on the host.
                is_paged = network.device.type == "cuda" and not network.rope.switches
                return (PagedEngine if is_paged else PackedEngine)(network, stops, limits)
        if not trial.passes(partial(trial.padded, None)):  # scoring and gradients run in this way
            cause = trial.error or "what it predicts for a text depends on the other texts"
            raise UsageError(
                f'{name} cannot run in a batch: {cause}. Try model.dtype = "float32", or use another model.'
            )
        for pads, continues in (
            product(dict.fromkeys([survey.padded_length(network), 0]), [True, False]) if cache.name else ()
        ):
            use = CacheUse(str(cache.name), cache.has_attention, pads, continues)
            if trial.passes(partial(trial.padded, use)):
                return PaddedEngine(network, stops, limits, use)
    log.warning(f"{name} has no cache that a batch can use, so long replies will be slow.")
    return PaddedEngine(network, stops, limits, None)


def _try_packing(network: CausalLM, calls: dict[torch.nn.Module, attention.Call], trial: "_Trial") -> bool:
    """Make the model's layers call `attention.attend`, and undo that unless it gives the right logits."""
    usual, structure = network.config._attn_implementation, network.structure
    attention.install(network.config, calls)
    # transformers' cache may hold less, as latent attention does. Two more layers stand for the activations.
    numbers = sum(2 * call.heads * call.width for call in calls.values())
    position_bytes = numbers * network.dtype.itemsize * (len(calls) + 2) // len(calls)
    for splits in True, False:
        network.structure = structure._replace(packs=True, splits=splits, position_bytes=position_bytes)
        if trial.passes(trial.packed):
            return True
    network.config._attn_implementation, network.structure = usual, structure
    return False


class _Trial:
    """A few texts, with the logits that the model gives each of them alone."""

    error: str | None = None  # what the last run raised

    def __init__(self, network: CausalLM) -> None:
        self._network = network
        longest = max(min([network.context, *network.rope.switches]), _REPLY + 2)
        tokens = partial(logit_check.random_tokens, vocabulary=network.vocabulary)
        self._texts = [
            [*tokens(2, seed=0), *tokens(length + _REPLY - 2, seed=length)][:longest] for length in _LENGTHS
        ]
        with torch.inference_mode():
            self._expected = [
                network.logits_at([text], [0], [(0, at) for at in range(len(text))]) for text in self._texts
            ]
        # Two members' adapters, which change nothing. Below the top layer, the members share their tokens.
        factors = {}
        for name in network.choose_linears(None, None)[-1:]:
            sides = network.linears[name].inputs, network.linears[name].outputs
            down, up = (torch.zeros(2, 1, x, device=network.device, dtype=network.dtype) for x in sides)
            factors[name] = down, up
        self._adapters = MultiLora(factors, 1.0)

    def passes(self, run: Callable[[], bool]) -> bool:
        self.error = None
        try:
            return run()
        except Exception as error:  # each model fails in its own way on input that it was not written for
            if memory.ran_out(error):
                raise
            self.error = f"{type(error).__name__}: {str(error)[:300]}"
            return False

    def packed(self) -> bool:
        runner, rows = PackedRunner(self._network, self._adapters), self._rows(same_length=False)

        def step(sequences: Sequence[SequenceState]) -> Logits:
            return runner.prefill(sequences, len(sequences) * max(_LENGTHS))

        with runner.attached():
            runner.cache.reserve(len(rows), max(map(len, self._texts)))
            return self._agrees(rows, step)

    def padded(self, use: CacheUse | None) -> bool:
        runner = PaddedRunner(self._network, self._adapters, use)
        rows = self._rows(same_length=bool(use and not use.pads))
        with runner.attached():
            runner.prefill(list(rows), 2 * len(rows))
            return self._agrees(rows, runner.decode, lenient=use is None)

    def _rows(self, same_length: bool) -> dict[SequenceState, int]:
        """Return sequences that hold the prompts, each with the index of its text."""
        lengths = [len(text) - _REPLY for text in self._texts]
        pairs = [(0, 0), (0, 0), (0, 2), (1, 0)] if same_length else [(0, 0), (0, 0), (0, 1), (1, 2), (1, 0)]
        rows = {}
        for slot, (member, index) in enumerate(pairs):
            length = lengths[0 if same_length else index]
            rows[SequenceState(member, self._texts[index][:length], length - 1, 0, slot)] = index
        return rows

    def _agrees(
        self,
        rows: dict[SequenceState, int],
        step: Callable[[Sequence[SequenceState]], Logits],
        lenient: bool = False,
    ) -> bool:
        """Go on with each text for a few tokens, and compare the logits. The first row leaves after one."""
        found: dict[SequenceState, dict[int, Tensor]] = {sequence: {} for sequence in rows}
        for number in range(_REPLY):
            logits = step(list(rows)[bool(number) :])
            for (sequence, at), row in zip(logits.positions, logits.distinct[logits.rows], strict=True):
                found[sequence][at] = row
                sequence.tokens.append(self._texts[rows[sequence]][at + 1])
        return all(
            logit_check.agree(
                torch.stack([*own.values()]), self._expected[index][[*own]], self._network.dtype, lenient
            )
            for own, index in zip(found.values(), rows.values(), strict=True)
        )
