"""The packed engine's form for a GPU: a paged cache, and a decode step that seldom reads anything back.

A row is admitted if the cache has room for its prompt. When the cache fills, the newest rows give up their
pages and wait. They are then read again, and go on with the same reply.
"""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from covey.errors import RunError
from covey.llm.engine import decode_step, sampling
from covey.llm.engine.decode_step import ROUND, Rows, Variant
from covey.llm.engine.packed_engine import PackedEngine
from covey.llm.engine.paged_cache import PAGE, PagedCache, PagedRow
from covey.llm.engine.protocol import Limits, Members, Refill, Request
from covey.llm.engine.scheduler import ActiveRequest, common_length
from covey.llm.engine.shared_prefixes import Prefix
from covey.llm.engine.step_runner import Inputs, StepRunner, modes_for
from covey.llm.model.causal_lm import CausalLM
from covey.system import memory, signals

# The shares of `Limits.memory` for the pages, for a step's logits, and for a prefill's own cache.
_PAGES, _LOGITS, _PREFILL = 0.7, 0.15, 0.15
_SMALLEST_BUCKET = 8


class PagedEngine(PackedEngine):
    """Replies with choices take a pass or two, so those stay with the packed engine, and so does scoring."""

    page = PAGE

    def __init__(self, network: CausalLM, stops: Iterable[int], limits: Limits) -> None:
        super().__init__(network, stops, limits)
        self.runner = StepRunner(network, modes_for(network))
        self._share = _PAGES

    def generate(self, members: Members, requests: Iterable[Request], refill: Refill = tuple) -> None:
        if not (requests := list(requests)) or requests[0].choices or members.watched:
            return super().generate(members, requests, refill)
        network, limits = self.network, self.limits
        rows = max(min(limits.rows, int(_LOGITS * limits.memory) // (16 * network.vocabulary)), 1)
        affordable = int(self._share * limits.memory) // (network.structure.position_bytes * self.page)
        pages = min(affordable, rows * math.ceil(network.context / self.page))
        try:
            self._generate(self._converted(members), requests, refill, rows, pages)
        except RuntimeError as error:
            # The caller tries again with fewer rows, which may not shrink the cache.
            if memory.ran_out(error):
                self._share /= 2
            raise
        finally:
            self.runner.release()

    def _generate(
        self, members: Members, requests: list[Request], refill: Refill, rows: int, pages: int
    ) -> None:
        network = self.network
        with torch.inference_mode():
            cache = PagedCache(network, pages, self.page)
            stops = torch.isin(
                torch.arange(network.vocabulary), torch.tensor([*self.stops], dtype=torch.long)
            )
            inputs = Inputs(cache.layers, members.adapters, stops.to(network.device))
        while requests:
            waiting = deque(self._row(x, Prefix.of(x, network) if members.reader else None) for x in requests)
            self._run(members, _Batch(cache, waiting, rows), inputs)
            requests = list(refill())

    def _converted(self, members: Members) -> Members:
        """Give the weights their final dtype now, since a captured step needs them to stay where they are."""
        own = self.network.parameters
        weights = {name: x.to(self.network.device, own[name].dtype) for name, x in members.weights.items()}
        return members._replace(
            weights=weights, reader=members.reader and members.reader._replace(weights=weights)
        )

    def _row(self, request: Request, prefix: Prefix | None) -> PagedRow:
        return PagedRow(ActiveRequest(request, self.network, prefix), list(request.prompt))

    def _run(self, members: Members, batch: "_Batch", inputs: Inputs) -> None:
        while batch.schedule():
            signals.check()
            batch.cache.prefill(batch.running, members, int(_PREFILL * self.limits.memory))
            self.network.set_weights(members.weights)
            requests = [row.active.request for row in batch.running]
            samples = any(x.temperature for x in requests)
            variant = Variant(samples, samples and any(x.top_p < 1 for x in requests), flash=False)
            steps = max(map(_steps, batch.running))
            results = self.runner.run(_packed(batch.running, members), inputs, variant, steps)
            noise = members.adapters.noise if members.adapters else {}
            for row, own in zip([*batch.running], results, strict=False):
                if self._extend(row, own[: _steps(row)], len(noise)):
                    self._finish(row, batch)

    def _extend(self, row: PagedRow, results: Tensor, modules: int) -> bool:
        """Add a round's tokens to a row, up to the one that ends its reply, and return whether one does."""
        completion = row.active.completion
        features = results[:, decode_step.FEATURES :].bfloat16()
        for step, columns in enumerate(results[:, : decode_step.FEATURES].tolist()):
            token, log_prob, sampled_log_prob, rival, overruled = columns
            completion.overruled += [len(completion.tokens)] if overruled else []
            if modules:
                completion.features.append(features[step].view(modules, -1))
                completion.rivals.append(int(rival))
            row.cached += 1
            if sampling.record(row.tokens, row.active, int(token), log_prob, sampled_log_prob, self.stops):
                return True
        return False

    def _finish(self, row: PagedRow, batch: "_Batch") -> None:
        """Deliver a row's completion. Its next turn keeps the pages of whatever the two have in common."""
        done, kept = row.active, 0
        if request := done.request.on_complete(done.completion):
            later = self._row(request, done.prefix)
            if later.active.shared == done.shared and not done.completion.failed:
                kept = common_length(row.tokens, later.tokens[:-1])
            row.active, row.tokens = later.active, later.tokens
        else:
            batch.running.remove(row)
        batch.cache.shrink(row, kept)


class _Batch:
    """The rows that run, oldest first, and those that wait."""

    def __init__(self, cache: PagedCache, waiting: deque[PagedRow], most: int) -> None:
        self.cache, self.running, self._waiting, self._most = cache, list[PagedRow](), waiting, most

    def schedule(self) -> bool:
        """Give the running rows the pages for a round, and admit more. Return whether any row is left."""
        cache, needed = self.cache, sum(map(self._missing, self.running))
        while needed > len(cache.free):
            needed -= self._missing(newest := self.running.pop())
            cache.shrink(newest, 0)
            self._waiting.appendleft(newest)
        # Some pages stay free, so that a row is not admitted only to be sent back in the next round.
        while self._waiting and len(self.running) < self._most:
            if (needed := needed + self._missing(self._waiting[0])) > len(cache.free) - len(
                self.running
            ) // 8:
                break
            self.running.append(self._waiting.popleft())
        if self._waiting and not self.running:
            raise RunError(
                f"The device's memory holds the keys and values of {cache.pages * cache.page:,} tokens, "
                f"and one text has {len(self._waiting[0].tokens):,}. Lower task.max_tokens, or use a smaller "
                "model."
            )
        for row in self.running:
            cache.grow(row, _reach(row))
        return bool(self.running)

    def _missing(self, row: PagedRow) -> int:
        return self.cache.missing(row, _reach(row))


def _steps(row: PagedRow) -> int:
    return min(row.active.max_length - len(row.tokens), ROUND)


def _reach(row: PagedRow) -> int:
    """Return how many positions a row's pages must hold by the end of the next round."""
    return len(row.tokens) - 1 + _steps(row)


def bucket(count: int, least: int) -> int:
    """Round a size up to a power of two, or to the number halfway between two of them."""
    power = 1 << (max(count, least) - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= max(count, least) else power


def _packed(running: list[PagedRow], members: Members) -> Rows:
    """Return a round's state on the CPU, with idle rows that fill its bucket."""
    count, width = bucket(len(running), _SMALLEST_BUCKET), bucket(max(len(x.pages) for x in running), 2)
    whole, real = np.zeros((4, count), np.int64), np.zeros((2, count), np.float32)
    table, forced = np.zeros((count, width), np.int32), np.full((count, ROUND), -1)
    uniforms = np.zeros((count, ROUND), np.float32)
    for index, row in enumerate(running):
        request, made = row.active.request, len(row.active.completion.tokens)
        whole[:, index] = row.tokens[-1], len(row.tokens) - 1, _steps(row), request.member
        real[:, index], table[index, : len(row.pages)] = (request.temperature, request.top_p), row.pages
        opening = request.opening[made : made + ROUND]
        forced[index, : len(opening)] = opening
        if row.active.random:  # a row that goes on uses them all, so waiting changes none of its draws
            uniforms[index] = [row.active.random.random() for _ in range(ROUND)]
    ranks = sum(len(x.whitening) for x in members.adapters.noise.values()) if members.adapters else 0
    results = torch.empty(count, ROUND, decode_step.FEATURES + ranks, device="meta")
    arrays = (*whole, table, forced, *real, uniforms, np.zeros(count, np.int64))
    return Rows._make([*map(torch.from_numpy, arrays), results])
