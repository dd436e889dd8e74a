"""Generation by vLLM, with each member as a LoRA adapter. It runs in a child, which is ended if it hangs."""

import hashlib
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from covey.errors import RunError
from covey.llm.engine.protocol import Completion, Limits, Members, Request
from covey.llm.engine.scheduler import More
from covey.llm.model import lora
from covey.llm.model.causal_lm import CausalLM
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
    "generation_config": "vllm",  # not the model's own top_k and penalties
    "logprobs_mode": "processed_logprobs",  # at the temperature that a token was drawn at
    "skip_tokenizer_init": True,
    "disable_log_stats": True,
    "max_model_len": -1,  # the model's context, or as much of it as there is memory for
}


class VllmEngine:
    """It does what `Engine` does. `network` gives the model's shape, and need have no weights."""

    def __init__(self, network: CausalLM, stops: Iterable[int], limits: Limits, timeout: float) -> None:
        self.network, self.stops, self.limits, self.timeout = network, frozenset(stops), limits, timeout
        self.adapter_seconds = 0.0  # spent on writing and loading them
        self._resources, self._numbers = ExitStack(), itertools.count()

    def start(self, device: str, arguments: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        self.folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="covey-vllm-")))
        self._log = self.folder / "log.txt"
        with self._log.open("wb") as log:
            main = "covey.llm.engine.vllm_server:serve"
            self.child = Child(main, Path.cwd(), {**_VARIABLES, **variables}, log=log.fileno())
        self._resources.callback(self.child.kill)
        # One token less, since vLLM scores a text only by also adding to it.
        self.network.context = self._call("start", device, {**_ARGUMENTS, **arguments}) - 1

    def generate(self, members: Members, requests: Iterable[Request], more: More = tuple) -> None:
        new, live = list(requests), dict[int, Request]()
        broken = _not_finite(members)  # their NaNs would stay in vLLM's cache, and spoil others' replies
        with self._holding(members):
            while new or live or (new := list(more())):
                for request in new:
                    if request.member in broken:
                        request.then(Completion(failed=True))
                live |= (added := {next(self._numbers): x for x in new if x.member not in broken})
                sent = [(number, x.member, list(x.prompt), self._sampling(x)) for number, x in added.items()]
                new = []
                for number, tokens, chances, _ in self._call("advance", sent) if live else ():
                    request = live.pop(number)
                    completion = self._completion(request, tokens, chances)
                    if (following := request.then(completion)) and not completion.failed:
                        new.append(following)

    def log_probs(
        self, members: Members, turns: Sequence[tuple[Sequence[int], Sequence[int]]]
    ) -> list[list[float]]:
        numbers, found = [next(self._numbers) for _ in turns], dict[int, list[float]]()
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        sent = [(n, 0, [*prompt, *reply], options) for n, (prompt, reply) in zip(numbers, turns, strict=True)]
        with self._holding(members):
            while len(found) < len(turns):
                found |= {number: chances for number, _, _, chances in self._call("advance", sent)}
                sent = []
        return [found[number][len(prompt) - 1 :] for number, (prompt, _) in zip(numbers, turns, strict=True)]

    def close(self) -> None:
        self._resources.close()

    @contextmanager
    def _holding(self, members: Members) -> Iterator[None]:
        assert not members.weights, "checked before the engine starts"
        started = time.perf_counter()
        # The files stay while they are in use: vLLM reads them again if it had to drop an adapter.
        with tempfile.TemporaryDirectory(dir=self.folder) as parent:
            self._call("load", _written(members, Path(parent)))
            self.adapter_seconds += time.perf_counter() - started
            yield

    def _sampling(self, request: Request) -> dict[str, Any]:
        seed = int.from_bytes(hashlib.sha256(request.seed.encode()).digest()[:7])
        return {
            "max_tokens": min(request.max_tokens, self.network.context - len(request.prompt)),
            "temperature": request.temperature,
            "seed": seed if request.temperature else None,
            "stop_token_ids": sorted(token for token in self.stops if token < self.network.vocabulary),
            "ignore_eos": True,  # the stops hold it
            "logprobs": 0,
        }

    def _completion(self, request: Request, tokens: list[int], chances: list[float]) -> Completion:
        return Completion(
            tokens,
            log_probs=chances if request.temperature in (0, 1) else [],
            sampled_log_probs=chances if request.temperature else [0.0] * len(tokens),
            truncated=tokens[-1] not in self.stops,
            failed=len(chances) < len(tokens) or not all(map(math.isfinite, chances)),
        )

    def _call(self, method: str, *arguments: Any) -> Any:
        connection, silent, said = self.child.connection, 0.0, 0
        try:
            with signals.immediate():
                connection.send((method, arguments))
            while not connection.poll(POLL_SECONDS):
                signals.check()
                # A download or a compilation may take any time, as long as it reports.
                logged = os.path.getsize(self._log) if method == "start" else 0
                silent, said = silent + POLL_SECONDS if logged == said else 0.0, logged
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
        ending = "".join(f"\n  {line[-300:]}" for line in lines)
        way_out = 'If memory is short, lower compute.chunk. compute.engine = "torch" works without vLLM.'
        return RunError(f"vLLM {what.rstrip('.')}.{' Its log ends:' * bool(lines)}{ending}\n{way_out}")


def _not_finite(members: Members) -> set[int]:
    pairs = members.adapters.factors.values() if members.adapters else ()
    sums = [factor.sum((1, 2)).tolist() for pair in pairs for factor in pair]
    return {member for member, own in enumerate(zip(*sums, strict=True)) if not math.isfinite(sum(own))}


def _written(members: Members, parent: Path) -> list[str]:
    """A PEFT folder for each member."""
    if (adapters := members.adapters) is None:
        return []
    factors = {name: (down.cpu(), up.cpu()) for name, (down, up) in adapters.factors.items()}
    count, rank, _ = next(iter(factors.values()))[0].shape
    config = json.dumps({"r": rank, "lora_alpha": adapters.scale * rank, "target_modules": list(factors)})
    folders = [parent / str(member) for member in range(count)]
    for member, folder in enumerate(folders):
        own = {name: (down[member], up[member]) for name, (down, up) in factors.items()}
        try:
            folder.mkdir()
            (folder / lora.CONFIG).write_text(config)
            lora.Lora(own, adapters.scale * rank).save(folder / lora.WEIGHTS)
        except (SafetensorError, OSError) as error:
            raise RunError(
                f"Cannot write an adapter in {parent}: {error}. Free space, or set TMPDIR."
            ) from None
    return [*map(str, folders)]
