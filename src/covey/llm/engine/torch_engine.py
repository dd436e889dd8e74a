"""The PyTorch engine: the `Scheduler` chooses a batch, the `ModelRunner` runs it, and this module samples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap

import torch
from torch import Tensor

from covey.llm.engine.model_runner import PREFILL_TOKENS, Logits, ModelRunner, SequenceState
from covey.llm.engine.protocol import Limits, Members, PromptAndReply, Refill, Request, TurnToScore
from covey.llm.engine.scheduler import ActiveRequest, Scheduler, capacity
from covey.llm.engine.shared_prefixes import Prefix, SharedPrefixes, waves
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.choices import Tokens, restricted, restricted_log_probs
from covey.system import signals

_SCORING_TOKENS = 512  # fewer than in a prefill pass, because scoring may keep the logits of every token


class TorchEngine:
    """An `Engine` that runs `network` in this process."""

    def __init__(self, network: CausalLM, stops: Iterable[int], limits: Limits) -> None:
        self.network, self.stops, self.limits = network, frozenset(stops), limits
        # This is kept between calls, because members that cannot share a batch take a call each.
        self._shared: SharedPrefixes | None = None

    def generate(self, members: Members, requests: Iterable[Request], refill: Refill = tuple) -> None:
        requests = list(requests)
        while requests:
            if members.reader:
                for prefixes, wave in waves(requests, self.network, self.limits):
                    self._read(members.reader, prefixes)
                    self._complete(members, wave)
            else:
                self._shared = None
                self._complete(members, requests)
            requests = list(refill())

    def log_probs(self, members: Members, turns: Sequence[PromptAndReply]) -> list[list[float]]:
        self.network.set_weights(members.weights)
        band = self.network.rope.band
        replies = {
            SequenceState(0, [*x.prompt, *x.reply[:-1]], len(x.prompt) - 1, band(len(x.prompt))): x
            for x in starmap(TurnToScore, turns)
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
                    for sequence, log_prob in _score(runner.prefill(batch, _SCORING_TOKENS), replies):
                        found[sequence].append(log_prob)
        return list(found.values())

    def _read(self, reader: Members, prefixes: list[Prefix]) -> None:
        if not (self._shared and self._shared.reader is reader and list(self._shared.slots) == prefixes):
            self._shared = None  # this frees the old cache before the new one is allocated
            self._shared = SharedPrefixes.read(self.network, reader, prefixes)

    def _complete(self, members: Members, requests: list[Request]) -> None:
        self.network.set_weights(members.weights)
        runner = ModelRunner(self.network, members.adapters, self._shared.cache if self._shared else None)
        scheduler = Scheduler(self.network, self.limits, runner.cache, self._shared)
        scheduler.add(requests)
        with runner.attached():
            while not scheduler.is_finished():
                signals.check()
                self._step(scheduler, runner)

    def _step(self, scheduler: Scheduler, runner: ModelRunner) -> None:
        sequences, is_prefill = scheduler.schedule()
        logits = runner.prefill(sequences, PREFILL_TOKENS) if is_prefill else runner.decode(sequences)
        if logits.positions:  # a long prompt takes several passes, and only the last gives logits
            has_choices = scheduler.running[sequences[0]].request.choices
            append = _append_choice_tokens if has_choices else self._append_tokens
            scheduler.finish(append(logits, scheduler.running))

    def _append_tokens(
        self, logits: Logits, running: Mapping[SequenceState, ActiveRequest]
    ) -> list[SequenceState]:
        """Sample the next token of each sequence that has logits, and return those that have finished."""
        sequences = [sequence for sequence, _ in logits.positions]
        actives = [running[sequence] for sequence in sequences]
        tokens, sampled_log_probs = _sample(logits, actives)
        _overrule(tokens, actives)
        _keep_features(logits, actives, tokens)
        finished = []
        for sequence, token, log_prob, sampled_log_prob in zip(
            sequences, tokens.tolist(), _log_probs(logits, tokens), sampled_log_probs.tolist(), strict=True
        ):
            active = running[sequence]
            completion = active.completion
            sequence.tokens.append(token)
            completion.tokens.append(token)
            completion.log_probs.append(log_prob)
            completion.sampled_log_probs.append(sampled_log_prob)
            completion.failed = not math.isfinite(log_prob)
            if (stop := active.request.stop) and token not in self.stops:
                completion.text = stop.final_text(completion.tokens)
            ended = token in self.stops or completion.text is not None
            completion.truncated = not ended and len(sequence.tokens) >= active.max_length
            if ended or completion.truncated or completion.failed:
                finished.append(sequence)
        return finished


def _append_choice_tokens(
    logits: Logits, running: Mapping[SequenceState, ActiveRequest]
) -> list[SequenceState]:
    """Like `_append_tokens`, but sample among the allowed tokens, and append those that must follow."""
    sequences = [sequence for sequence, _ in logits.positions]
    actives = [running[sequence] for sequence in sequences]
    tries = [active.request.choices for active in actives if active.request.choices]
    allowed = [trie.allowed(one.completion.tokens) for trie, one in zip(tries, actives, strict=True)]
    rows = torch.arange(len(sequences), device=logits.rows.device)
    logits = logits._replace(distinct=restricted(logits.distinct, logits.rows, allowed), rows=rows)
    columns, sampled_log_probs = _sample(logits, actives)
    _overrule(columns, actives, allowed)
    _keep_features(logits, actives, columns, allowed)
    draws = zip(columns.tolist(), _log_probs(logits, columns), sampled_log_probs.tolist(), strict=True)
    finished = []
    for sequence, trie, among, (column, log_prob, sampled_log_prob) in zip(
        sequences, tries, allowed, draws, strict=True
    ):
        completion = running[sequence].completion
        completion.failed = not math.isfinite(log_prob)
        # A draw from logits that are not finite may land on the padding.
        tokens = trie.continuation(completion.tokens, among[0 if completion.failed else column])
        completion.allowed[len(completion.tokens)] = among
        completion.tokens += tokens
        completion.log_probs.append(log_prob)
        completion.sampled_log_probs.append(sampled_log_prob)
        completion.text = trie.replies.get(tuple(completion.tokens))
        sequence.tokens += tokens
        sequence.logits_from = len(sequence.tokens) - 1
        if completion.text is not None or completion.failed:
            finished.append(sequence)
    return finished


def _overrule(chosen: Tensor, actives: list[ActiveRequest], allowed: Sequence[Tokens] = ()) -> None:
    """Put the next token of each `Request.opening` into `chosen`. `allowed` names the logits' columns."""
    for row, active in enumerate(actives):
        index = len(active.completion.log_probs)
        for token in active.request.opening[index : index + 1]:
            if not allowed or token in allowed[row]:
                column = allowed[row].index(token) if allowed else token
                active.completion.overruled += [index] if column != int(chosen[row]) else []
                chosen[row] = column


def _keep_features(
    logits: Logits, actives: list[ActiveRequest], chosen: Tensor, allowed: Sequence[Tokens] = ()
) -> None:
    """Record each token's features and rival, if the pass gave any. `allowed` is as in `_overrule`."""
    if not logits.features:
        return
    first, second = logits.distinct.topk(2).indices[logits.rows].T
    rivals = torch.where(first == chosen, second, first).tolist()
    if allowed:  # logits that are not finite may put the padding first
        rivals = [among[column % len(among)] for among, column in zip(allowed, rivals, strict=True)]
    for active, features, rival in zip(actives, logits.features, rivals, strict=True):
        active.completion.features.append(features)
        active.completion.rivals.append(rival)


def _score(logits: Logits, turns: Mapping[SequenceState, TurnToScore]) -> list[tuple[SequenceState, float]]:
    """Return the log-probability of each token to score that this pass predicts, with its sequence."""
    indices, sequences, tokens, allowed = [], [], [], []
    for index, (sequence, at) in enumerate(logits.positions):
        turn, position = turns[sequence], at - sequence.logits_from
        if position in turn.positions:
            indices.append(index)
            sequences.append(sequence)
            tokens.append(turn.reply[position])
            allowed += [turn.allowed[position]] if turn.allowed else []
    rows = logits.rows[indices]
    if allowed:
        log_probs = restricted_log_probs(logits.distinct, rows, tokens, allowed).tolist()
    else:
        log_probs = _log_probs(logits._replace(rows=rows), rows.new_tensor(tokens))
    return list(zip(sequences, log_probs, strict=True))


def _sample(logits: Logits, actives: list[ActiveRequest]) -> tuple[Tensor, Tensor]:
    """Return a token for each request, and its log-probability at the request's temperature.

    Each request has its own random generator, so the rest of the batch cannot change what it draws.
    """
    tokens = logits.distinct.argmax(-1)[logits.rows]
    log_probs = torch.zeros_like(tokens, dtype=torch.float32)
    draws = [
        (row, active.request.temperature, active.random.random())
        for row, active in enumerate(actives)
        if active.random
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
