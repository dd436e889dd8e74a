"""Generation: rows join the batch as there is room, and leave it as they finish."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from random import Random

import torch
from torch import Tensor

from covey.errors import UsageError
from covey.llm.engine.model_runner import ModelRunner, SequenceState
from covey.llm.engine.protocol import Completion, Limits, Members, Request
from covey.llm.model.attention import padded
from covey.llm.model.causal_lm import CausalLM
from covey.system import signals

_PASS_TOKENS = 4096  # bounds the activations of a pass over prompts
_PASS_LOGITS = 512


More = Callable[[], Iterable[Request]]  # asked when the batch has run dry; `tuple` gives none


def check_prompt(prompt: Sequence[int], network: CausalLM, what: str) -> None:
    if max(prompt) >= network.vocabulary:
        raise UsageError(
            f"{what} has a token that the model lacks. Use the tokenizer that it was trained with."
        )
    if len(prompt) >= network.context:
        raise UsageError(
            f"{what} has {len(prompt):,} tokens, which leaves no room for a reply in the model's context of "
            f"{network.context:,}. Shorten it, or use a model with a longer context."
        )


class _Draft:
    """A request, and its completion so far."""

    def __init__(self, request: Request, context: int) -> None:
        self.request, self.completion = request, Completion()
        self.end = min(len(request.prompt) + request.max_tokens, context)
        self.random = Random(request.seed) if request.temperature else None


class Engine:
    def __init__(self, network: CausalLM, stops: Iterable[int], limits: Limits) -> None:
        self.network, self.stops, self.limits = network, frozenset(stops), limits

    def generate(self, members: Members, requests: Iterable[Request], more: More = tuple) -> None:
        """Answer the requests, those that follow from the answers, and whenever none is left, `more`."""
        self.network.set_weights(members.weights)
        decoder = ModelRunner(self.network, members.adapters)
        waiting = deque(_Draft(request, self.network.context) for request in requests)
        live: dict[SequenceState, _Draft] = {}
        idle = 0  # passes that new prompts have sat out, summed over them
        with decoder.attached():
            while waiting or live:
                signals.check()
                self._admit(waiting, live)
                decoder.cache.reserve(len(live), max(len(row.tokens) for row in live))
                # Each pass reads all the weights, so new prompts gather until their wait has cost as much.
                prompts = [row for row in live if row.pending > 1]
                idle = idle + len(prompts) if prompts else 0
                if 2 * idle >= len(live):
                    rows, width = prompts, max(_PASS_TOKENS // len(prompts), 1)
                else:
                    rows, width = [row for row in live if row.pending == 1], 1
                ended = self._extend(*decoder.advance(rows, width), live)
                self._release(ended, decoder, waiting, live)
                if not (waiting or live):
                    waiting += (_Draft(request, self.network.context) for request in more())

    def log_probs(
        self, members: Members, turns: Sequence[tuple[Sequence[int], Sequence[int]]]
    ) -> list[list[float]]:
        """How likely member 0 finds each token of each (prompt, reply)."""
        self.network.set_weights(members.weights)
        band = self.network.rope.band
        rows = [
            SequenceState(0, [*prompt, *reply[:-1]], len(prompt) - 1, band(len(prompt)))
            for prompt, reply in turns
        ]
        replies = {row: reply for row, (_, reply) in zip(rows, turns, strict=True)}
        found: dict[SequenceState, list[float]] = {row: [] for row in rows}
        waiting = sorted(rows, key=lambda row: -len(row.tokens))
        while waiting:
            length = len(waiting[0].tokens)
            batch = waiting[: min(self._capacity(length), _PASS_LOGITS)]
            del waiting[: len(batch)]
            for slot, row in enumerate(batch):
                row.slot = slot
            decoder = ModelRunner(self.network, members.adapters)
            with decoder.attached():
                decoder.cache.reserve(len(batch), length)
                while batch := [row for row in batch if row.pending]:
                    signals.check()
                    logits, wanted, which = decoder.advance(batch, _PASS_LOGITS // len(batch))
                    tokens = which.new_tensor([replies[row][at - row.wanted] for row, at in wanted])
                    for (row, _), value in zip(wanted, _log_probs(logits, which, tokens), strict=True):
                        found[row].append(value)
        return list(found.values())

    def _capacity(self, length: int) -> int:
        return max(min(self.limits.rows, self.limits.memory // self.network.row_bytes(padded(length))), 1)

    def _admit(self, waiting: deque[_Draft], live: dict[SequenceState, _Draft]) -> None:
        longest = max((draft.end for draft in live.values()), default=0) if waiting else 0
        while waiting and len(live) < self._capacity(longest := max(longest, waiting[0].end)):
            member, prompt = waiting[0].request.member, list(waiting[0].request.prompt)
            row = SequenceState(
                member, prompt, len(prompt) - 1, self.network.rope.band(len(prompt)), slot=len(live)
            )
            live[row] = waiting.popleft()

    def _extend(
        self,
        logits: Tensor,
        wanted: list[tuple[SequenceState, int]],
        which: Tensor,
        live: dict[SequenceState, _Draft],
    ) -> list[SequenceState]:
        """Give each wanted row its next token, and return the rows whose reply that ends."""
        if not wanted:
            return []
        tokens, chances = _sample(logits, which, [live[row] for row, _ in wanted])
        ended = []
        for (row, _), token, log_prob, chance in zip(
            wanted, tokens.tolist(), _log_probs(logits, which, tokens), chances.tolist(), strict=True
        ):
            draft = live[row]
            row.tokens.append(token)
            draft.completion.tokens.append(token)
            draft.completion.log_probs.append(log_prob)
            draft.completion.sampled_log_probs.append(chance)
            draft.completion.failed = not math.isfinite(log_prob)
            draft.completion.truncated = token not in self.stops and len(row.tokens) >= draft.end
            if token in self.stops or draft.completion.truncated or draft.completion.failed:
                ended.append(row)
        return ended

    def _release(
        self,
        ended: list[SequenceState],
        decoder: ModelRunner,
        waiting: deque[_Draft],
        live: dict[SequenceState, _Draft],
    ) -> None:
        """Start each row's next turn in its own slot, or close the gap that it leaves."""
        freed = []
        for row in ended:
            done = live[row]
            request = done.request.then(done.completion)
            draft = request and _Draft(request, self.network.context)
            if draft and not done.completion.failed and len(live) <= self._capacity(draft.end):
                # The template may have rewritten earlier turns, so the cache holds only as far as they agree.
                prompt = list(draft.request.prompt)
                band = self.network.rope.band(len(prompt))
                kept = min(len(row.history), len(prompt) - 1) if band == row.band else 0
                kept = next((at for at in range(kept) if row.tokens[at] != prompt[at]), kept)
                row.tokens, row.history, row.wanted = prompt, row.history[:kept], len(prompt) - 1
                row.band, live[row] = band, draft
                continue
            if draft:
                waiting.appendleft(draft)
            if done.completion.failed:
                decoder.cache.wipe(row.slot)
            freed.append(row.slot)
            del live[row]
        if freed:
            movers = [row for row in live if row.slot >= len(live)]
            gaps = [slot for slot in freed if slot < len(live)]
            decoder.cache.move([row.slot for row in movers], gaps)
            for row, gap in zip(movers, gaps, strict=True):
                row.slot = gap


def _sample(logits: Tensor, which: Tensor, drafts: list[_Draft]) -> tuple[Tensor, Tensor]:
    """Tokens with their log chances. Each reply draws from its own stream, whatever the batch holds."""
    tokens = logits.argmax(-1)[which]
    chances = torch.zeros_like(tokens, dtype=torch.float32)
    draws = [
        (i, draft.request.temperature, draft.random.random())
        for i, draft in enumerate(drafts)
        if draft.random
    ]
    if draws:
        rows, temperatures, uniforms = zip(*draws, strict=True)
        chosen = logits[which[list(rows)]].float()
        chosen -= chosen.amax(-1, keepdim=True)
        spread = chosen.new_tensor(temperatures).clamp(min=1e-30)[:, None]
        cumulative = chosen.div_(spread).exp().cumsum(-1)
        levels = (1 - chosen.new_tensor(uniforms)[:, None]).clamp(min=1e-9) * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, levels).clamp(max=logits.shape[-1] - 1)
        tokens[list(rows)] = drawn[:, 0]
        chances[list(rows)] = chosen.gather(1, drawn)[:, 0] - cumulative[:, -1].log()
    return tokens, chances


def _log_probs(logits: Tensor, which: Tensor, tokens: Tensor) -> list[float]:
    return logits.log_softmax(-1, dtype=torch.float32)[which, tokens].tolist()
