"""Continuous batching: sequences join the batch when there is room, and leave it when they finish."""

from collections import deque
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from covey.llm.engine.model_runner import SequenceState
from covey.llm.engine.protocol import Completion, Limits, Request
from covey.llm.model.attention import KVCache, padded
from covey.llm.model.causal_lm import CausalLM


class ActiveRequest:
    """A request and its completion so far."""

    def __init__(self, request: Request, context: int) -> None:
        choices = request.choices
        # The tokens that all choices begin with are read together with the prompt.
        self.request, self.completion = request, Completion(list(choices.opening) if choices else [])
        self.max_length = min(
            len(request.prompt) + (choices.longest if choices else request.max_tokens), context
        )
        self.random = Random(request.seed) if request.temperature else None


class Batch(NamedTuple):
    sequences: list[SequenceState]
    is_prefill: bool


def capacity(network: CausalLM, limits: Limits, length: int) -> int:
    """Return how many sequences of this length may run at once."""
    return max(min(limits.rows, limits.memory // network.row_bytes(padded(length))), 1)


class Scheduler:
    """Chooses the sequences of each forward pass, and gives each running sequence a slot in the KV cache."""

    def __init__(self, network: CausalLM, limits: Limits, cache: KVCache) -> None:
        self._network, self._limits, self._cache = network, limits, cache
        self.waiting: deque[ActiveRequest] = deque()
        self.running: dict[SequenceState, ActiveRequest] = {}
        self._prefill_delay = 0  # the passes that prompts have waited for prefill, summed over the prompts

    def add(self, requests: Iterable[Request]) -> None:
        self.waiting += (ActiveRequest(request, self._network.context) for request in requests)

    def is_finished(self) -> bool:
        return not (self.waiting or self.running)

    def schedule(self) -> Batch:
        """Admit the waiting requests that fit, and choose between a prefill pass and a decode pass."""
        self._admit()
        self._cache.reserve(len(self.running), max(len(sequence.tokens) for sequence in self.running))
        prompts = [sequence for sequence in self.running if sequence.uncached > 1]
        # Every pass reads all the weights, so prompts gather until their delay has cost as much as a pass.
        self._prefill_delay = self._prefill_delay + len(prompts) if prompts else 0
        if 2 * self._prefill_delay >= len(self.running):
            return Batch(prompts, is_prefill=True)
        return Batch([sequence for sequence in self.running if sequence.uncached == 1], is_prefill=False)

    def finish(self, sequences: list[SequenceState]) -> None:
        """Deliver these sequences' completions. A next turn takes over the same slot if there is room."""
        freed = []
        for sequence in sequences:
            done = self.running[sequence]
            request = done.request.on_complete(done.completion)
            next_turn = request and ActiveRequest(request, self._network.context)
            if (
                next_turn
                and not done.completion.failed
                and self._fits(len(self.running), next_turn.max_length)
            ):
                self._continue(sequence, next_turn)
                continue
            if next_turn:
                self.waiting.appendleft(next_turn)
            if done.completion.failed:
                self._cache.clear(sequence.slot)
            freed.append(sequence.slot)
            del self.running[sequence]
        if freed:
            self._compact(freed)

    def _fits(self, count: int, length: int) -> bool:
        return count <= capacity(self._network, self._limits, length)

    def _admit(self) -> None:
        if not self.waiting:
            return
        longest = max((generation.max_length for generation in self.running.values()), default=0)
        while self.waiting:
            longest = max(longest, self.waiting[0].max_length)
            if not self._fits(len(self.running) + 1, longest):
                return
            generation = self.waiting.popleft()
            member, prompt = (
                generation.request.member,
                [*generation.request.prompt, *generation.completion.tokens],
            )
            band = self._network.rope.band(len(generation.request.prompt))
            sequence = SequenceState(member, prompt, len(prompt) - 1, band, slot=len(self.running))
            self.running[sequence] = generation

    def _continue(self, sequence: SequenceState, next_turn: ActiveRequest) -> None:
        prompt = [*next_turn.request.prompt, *next_turn.completion.tokens]
        band = self._network.rope.band(len(next_turn.request.prompt))
        # The chat template may have rewritten earlier turns, so only the common prefix stays cached.
        kept = min(len(sequence.prefix_ids), len(prompt) - 1) if band == sequence.band else 0
        kept = next((at for at in range(kept) if sequence.tokens[at] != prompt[at]), kept)
        sequence.tokens, sequence.prefix_ids = prompt, sequence.prefix_ids[:kept]
        sequence.logits_from, sequence.band = len(prompt) - 1, band
        self.running[sequence] = next_turn

    def _compact(self, freed: list[int]) -> None:
        """Move the last sequences into the freed slots, so that the running ones fill the first slots."""
        moved = [sequence for sequence in self.running if sequence.slot >= len(self.running)]
        gaps = [slot for slot in freed if slot < len(self.running)]
        self._cache.move([sequence.slot for sequence in moved], gaps)
        for sequence, gap in zip(moved, gaps, strict=True):
            sequence.slot = gap
