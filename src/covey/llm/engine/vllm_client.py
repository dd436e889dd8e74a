"""Generation by vLLM, with each member as a LoRA adapter. vLLM runs in a child process in case it hangs."""

import hashlib
import itertools
import math
import os
import pickle
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from covey.errors import RunError
from covey.llm.engine.protocol import (
    AdapterSource,
    Completion,
    Limits,
    Members,
    PromptAndReply,
    Refill,
    Request,
)
from covey.llm.engine.vllm_server import Output, Submission
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.lora import Lora
from covey.system import signals
from covey.system.child_process import POLL_SECONDS, Child

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_ARGUMENTS = {
    "enable_lora": True,
    "enable_prefix_caching": True,
    "generation_config": "vllm",  # ignore the top_k and penalties that the model ships with
    "logprobs_mode": "processed_logprobs",  # at the temperature that a token was drawn at
    "skip_tokenizer_init": True,
    "disable_log_stats": True,
    "max_model_len": -1,  # the model's context, or as much of it as there is memory for
}


class VllmEngine:
    """An `Engine` that vLLM serves. `network` only gives the model's shape, so it needs no weights."""

    def __init__(self, network: CausalLM, stops: Iterable[int], limits: Limits, timeout: float) -> None:
        self.network, self.stops, self.limits, self.timeout = network, frozenset(stops), limits, timeout
        self.adapter_seconds = 0.0  # spent on sending adapters or their seeds
        self._resources, self._numbers = ExitStack(), itertools.count()

    def start(self, device: str, arguments: Mapping[str, object], variables: Mapping[str, str]) -> None:
        torch.cuda.empty_cache()  # vLLM needs its share free, and PyTorch keeps what an earlier run took
        self.folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="covey-vllm-")))
        self._log = self.folder / "log.txt"
        with self._log.open("wb") as log:
            main = "covey.llm.engine.vllm_server:serve"
            self.child = Child(main, Path.cwd(), {**_VARIABLES, **variables}, log=log.fileno())
        self._resources.callback(self.child.kill)
        # The context is one token shorter, because vLLM can score a text only by also generating a token.
        self.network.context = self._call("start", device, {**_ARGUMENTS, **arguments}) - 1

    def generate(self, members: Members, requests: Iterable[Request], refill: Refill = tuple) -> None:
        new, running = list(requests), dict[int, Request]()
        # Diverged members are not sent: their NaNs would stay in vLLM's KV cache and corrupt other replies.
        diverged = self._load(members)
        while new or running or (new := list(refill())):
            for request in new:
                if request.member in diverged:
                    request.on_complete(Completion(failed=True))
            running |= (added := {next(self._numbers): x for x in new if x.member not in diverged})
            sent = [Submission(n, x.member, list(x.prompt), self._sampling(x)) for n, x in added.items()]
            new = []
            for output in self._advance(sent) if running else ():
                request = running.pop(output.number)
                completion = self._completion(request, output.tokens, output.log_probs)
                if (next_turn := request.on_complete(completion)) and not completion.failed:
                    new.append(next_turn)

    def log_probs(self, members: Members, turns: Sequence[PromptAndReply]) -> list[list[float]]:
        numbers, found = [next(self._numbers) for _ in turns], dict[int, list[float]]()
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        sent = [
            Submission(n, 0, [*prompt, *reply], options)
            for n, (prompt, reply, *_) in zip(numbers, turns, strict=True)
        ]
        self._load(members)
        while len(found) < len(turns):
            found |= {output.number: output.prompt_log_probs for output in self._advance(sent)}
            sent = []
        return [found[number][len(prompt) - 1 :] for number, (prompt, *_) in zip(numbers, turns, strict=True)]

    def close(self) -> None:
        self._resources.close()

    def _load(self, members: Members) -> Collection[int]:
        """Replace vLLM's adapters with the members', and return the members that have diverged."""
        assert not members.weights, "checked before the engine starts"
        started, source = time.perf_counter(), _source_of(members)
        # The connection's own pickler would put each tensor in shared memory, which containers lack.
        self._call("load", pickle.dumps(source))
        self.adapter_seconds += time.perf_counter() - started
        return source.diverged()

    def _sampling(self, request: Request) -> dict[str, object]:
        assert not request.choices, "checked before the engine starts"
        seed = int.from_bytes(hashlib.sha256(request.seed.encode()).digest()[:7])
        return {
            "max_tokens": min(request.max_tokens, self.network.context - len(request.prompt)),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": seed if request.temperature else None,
            "stop_token_ids": sorted(token for token in self.stops if token < self.network.vocabulary),
            "ignore_eos": True,  # stop_token_ids includes the EOS token
            "logprobs": 0,
        }

    def _completion(self, request: Request, tokens: list[int], log_probs: list[float]) -> Completion:
        text = None
        if request.stop:  # vLLM has no tokenizer here, so it generates past a stop string
            so_far = []
            for token in itertools.takewhile(lambda token: token not in self.stops, tokens):
                so_far.append(token)
                if (text := request.stop.final_text(so_far)) is not None:
                    tokens, log_probs = so_far, log_probs[: len(so_far)]
                    break
        return Completion(
            tokens,
            log_probs=log_probs
            if not request.temperature or request.temperature == request.top_p == 1
            else [],
            sampled_log_probs=log_probs if request.temperature else [0.0] * len(tokens),
            truncated=text is None and tokens[-1] not in self.stops,
            failed=len(log_probs) < len(tokens) or not all(map(math.isfinite, log_probs)),
            text=text,
        )

    def _advance(self, submissions: list[Submission]) -> list[Output]:
        outputs: list[Output] = self._call("advance", submissions)
        return outputs

    def _call(self, method: str, *arguments: object) -> Any:
        """Call a method of the child's `Server`, and raise `RunError` if it fails, dies or hangs."""
        connection, silent, last_size = self.child.connection, 0.0, 0
        try:
            with signals.immediate():
                connection.send((method, arguments))
            while not connection.poll(POLL_SECONDS):
                signals.check()
                # A download or a compilation may take any time, as long as the log keeps growing.
                size = os.path.getsize(self._log) if method == "start" else 0
                silent, last_size = silent + POLL_SECONDS if size == last_size else 0.0, size
                if silent > self.timeout:
                    raise self._failure(f"hung: it gave no answer in compute.timeout = {self.timeout:g} s")
            answer = connection.recv()
        except (EOFError, ConnectionError):
            raise self._failure(f"died ({self.child.death()})") from None
        if isinstance(answer, Exception):
            raise self._failure(f"failed: {answer}")
        return answer

    def _failure(self, what: str) -> RunError:
        lines = self._log.read_text(errors="replace").strip().splitlines()[-5:]
        ending = "\n  ".join([" Its log ends:", *(line[-300:] for line in lines)]) if lines else ""
        way_out = 'If memory is short, lower compute.chunk. compute.engine = "torch" works without vLLM.'
        return RunError(f"vLLM {what.rstrip('.')}.{ending}\n{way_out}")


class _Given(list[Lora]):
    """An `AdapterSource` for adapters that have no seeds, such as the model's own."""

    def diverged(self) -> set[int]:
        sums = (sum(x.sum() for pair in own.factors.values() for x in pair) for own in self)
        return {member for member, total in enumerate(sums) if not math.isfinite(total)}

    def adapter(self, member: int, device: torch.device) -> Lora:
        return self[member]


def _source_of(members: Members) -> AdapterSource:
    if (adapters := members.adapters) is None:
        return members.source or _Given()
    count, rank, _ = next(iter(adapters.factors.values()))[0].shape

    def own(member: int) -> Lora:
        # Each is a copy, because a view is pickled with the whole tensor that it belongs to.
        factors = {
            name: (down[member].to("cpu", copy=True), up[member].to("cpu", copy=True))
            for name, (down, up) in adapters.factors.items()
        }
        return Lora(factors, adapters.scale * rank)

    return _Given(map(own, range(count)))
