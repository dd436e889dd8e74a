"""The PyTorch engine: the `Scheduler` chooses a batch, the `ModelRunner` runs it, and this module samples."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from covey.llm.engine.model_runner import Logits, ModelRunner, SequenceState
from covey.llm.engine.protocol import Limits, Members, PromptAndReply, Refill, Request
from covey.llm.engine.scheduler import ActiveRequest, Scheduler, capacity
from covey.llm.model.causal_lm import CausalLM
from covey.system import signals

_PREFILL_TOKENS = 4096  # bounds the activations of a prefill pass
_SCORING_TOKENS = 512  # is lower, because a scoring pass may keep the logits of every token


class TorchEngine:
    """An `Engine` that runs `network` in this process."""

    def __init__(self, network: CausalLM, stops: Iterable[int], limits: Limits) -> None:
        self.network, self.stops, self.limits = network, frozenset(stops), limits

    def generate(self, members: Members, requests: Iterable[Request], refill: Refill = tuple) -> None:
        self.network.set_weights(members.weights)
        runner = ModelRunner(self.network, members.adapters)
        scheduler = Scheduler(self.network, self.limits, runner.cache)
        scheduler.add(requests)
        with runner.attached():
            while not scheduler.is_finished():
                signals.check()
                self._step(scheduler, runner)
                if scheduler.is_finished():
                    scheduler.add(refill())

    def log_probs(self, members: Members, turns: Sequence[PromptAndReply]) -> list[list[float]]:
        self.network.set_weights(members.weights)
        band = self.network.rope.band
        replies = {
            SequenceState(0, [*prompt, *reply[:-1]], len(prompt) - 1, band(len(prompt))): reply
            for prompt, reply in turns
        }
        found: dict[SequenceState, list[float]] = {sequence: [] for sequence in replies}
        waiting = sorted(replies, key=lambda sequence: -len(sequence.tokens))
        while waiting:
            length = len(waiting[0].tokens)
            batch = waiting[: min(capacity(self.network, self.limits, length), _SCORING_TOKENS)]
            del waiting[: len(batch)]
            for slot, sequence in enumerate(batch):
                sequence.slot = slot
            runner = ModelRunner(self.network, members.adapters)
            with runner.attached():
                runner.cache.reserve(len(batch), length)
                while batch := [sequence for sequence in batch if sequence.uncached]:
                    signals.check()
                    logits = runner.prefill(batch, _SCORING_TOKENS)
                    tokens = [
                        replies[sequence][at - sequence.logits_from] for sequence, at in logits.positions
                    ]
                    log_probs = _log_probs(logits, logits.rows.new_tensor(tokens))
                    for (sequence, _), log_prob in zip(logits.positions, log_probs, strict=True):
                        found[sequence].append(log_prob)
        return list(found.values())

    def _step(self, scheduler: Scheduler, runner: ModelRunner) -> None:
        sequences, is_prefill = scheduler.schedule()
        logits = runner.prefill(sequences, _PREFILL_TOKENS) if is_prefill else runner.decode(sequences)
        if logits.positions:  # a long prompt takes several passes, and only the last gives logits
            scheduler.finish(self._append_tokens(logits, scheduler.running))

    def _append_tokens(
        self, logits: Logits, running: Mapping[SequenceState, ActiveRequest]
    ) -> list[SequenceState]:
        """Sample the next token of each sequence that has logits, and return those that have finished."""
        sequences = [sequence for sequence, _ in logits.positions]
        tokens, sampled_log_probs = _sample(logits, [running[sequence] for sequence in sequences])
        finished = []
        for sequence, token, log_prob, sampled_log_prob in zip(
            sequences, tokens.tolist(), _log_probs(logits, tokens), sampled_log_probs.tolist(), strict=True
        ):
            generation = running[sequence]
            completion = generation.completion
            sequence.tokens.append(token)
            completion.tokens.append(token)
            completion.log_probs.append(log_prob)
            completion.sampled_log_probs.append(sampled_log_prob)
            completion.failed = not math.isfinite(log_prob)
            completion.truncated = token not in self.stops and len(sequence.tokens) >= generation.max_length
            if token in self.stops or completion.truncated or completion.failed:
                finished.append(sequence)
        return finished


def _sample(logits: Logits, generations: list[ActiveRequest]) -> tuple[Tensor, Tensor]:
    """Return a token for each generation, and its log-probability at the request's temperature.

    Each generation has its own random generator, so the rest of the batch cannot change what it draws.
    """
    tokens = logits.distinct.argmax(-1)[logits.rows]
    log_probs = torch.zeros_like(tokens, dtype=torch.float32)
    draws = [
        (row, generation.request.temperature, generation.random.random())
        for row, generation in enumerate(generations)
        if generation.random
    ]
    if draws:
        rows, temperatures, uniforms = zip(*draws, strict=True)
        scaled = logits.distinct[logits.rows[list(rows)]].float()
        scaled -= scaled.amax(-1, keepdim=True)
        scaled /= scaled.new_tensor(temperatures).clamp(min=1e-30)[:, None]
        cumulative = scaled.exp().cumsum(-1)
        thresholds = (1 - scaled.new_tensor(uniforms)[:, None]).clamp(min=1e-9) * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, thresholds).clamp(max=scaled.shape[-1] - 1)
        tokens[list(rows)] = drawn[:, 0]
        log_probs[list(rows)] = scaled.gather(1, drawn)[:, 0] - cumulative[:, -1].log()
    return tokens, log_probs


def _log_probs(logits: Logits, tokens: Tensor) -> list[float]:
    return logits.distinct.log_softmax(-1, dtype=torch.float32)[logits.rows, tokens].tolist()
