"""The child process that runs vLLM. It answers one call at a time, so that no batch depends on timing."""

import inspect
import pickle
import time
import traceback
from collections.abc import Mapping
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from covey.llm.engine.protocol import AdapterSource
from covey.llm.model.lora import Lora

_REPORT_SECONDS = 1.0
# Each pass adds a token, so no request can need this many times the context length in passes.
_IDLE_CONTEXTS = 10


class Submission(NamedTuple):
    number: int
    member: int
    prompt: list[int]
    sampling: Mapping[str, object]  # arguments of vLLM's SamplingParams


class Output(NamedTuple):
    number: int  # of the submission
    tokens: list[int]
    log_probs: list[float]
    prompt_log_probs: list[float]  # from the second token on, if the submission asked for them


class Server:
    """The methods that `VllmEngine` calls by name. vLLM's own untyped objects stay in this process."""

    def __init__(self) -> None:
        self._adapters: list[Any] = []
        self._loaded = self._passes = 0  # the passes since a request last finished

    def start(self, device: str, arguments: dict[str, object]) -> int:
        """Start vLLM, and return the context length that it has memory for."""
        from vllm import EngineArgs, LLMEngine
        from vllm.platforms import current_platform

        if (built := current_platform.device_type) != device:
            raise ValueError(f"this vLLM runs on {built or 'no device here'}, and compute.device is {device}")
        self._device = torch.device(device)
        self._serve_from_source()
        self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        self._context = int(self._engine.model_config.max_model_len)
        return self._context

    def load(self, source: bytes) -> None:
        """Replace the adapters. Names and ids are never reused, because they key the prefix cache."""
        from vllm.lora.request import LoRARequest

        while self._adapters:
            self._engine.remove_lora(self._adapters.pop().lora_int_id)
        self._source: AdapterSource = pickle.loads(source)
        for member in range(len(self._source)):
            self._loaded += 1
            self._adapters.append(LoRARequest(f"member-{self._loaded}", self._loaded, f"/{member}"))

    def _serve_from_source(self) -> None:
        """Make vLLM take an adapter from the source whenever it would read one from the folder /MEMBER."""
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.peft_helper import PEFTHelper

        @lru_cache(1)  # both functions need it, one after the other
        def adapter(folder: str, loaded: int) -> Lora:
            return self._source.adapter(int(folder[1:]), self._device)

        def read_config(folder: str, *_: object) -> Any:
            own = adapter(folder, self._loaded)
            return PEFTHelper(r=own.rank, lora_alpha=own.alpha, target_modules=list(own.factors))

        def read_weights(folder: str, _: object, **options: Any) -> Any:
            known = inspect.signature(LoRAModel.from_lora_tensors).parameters
            options = {key: x for key, x in options.items() if key in known} | {"device": str(self._device)}
            tensors = adapter(folder, self._loaded).tensors(self._device)
            return LoRAModel.from_lora_tensors(tensors=tensors, **options)

        PEFTHelper.from_local_dir, LoRAModel.from_local_checkpoint = read_config, read_weights

    def advance(self, submissions: list[Submission]) -> list[Output]:
        """Add requests, and run until some finish or it is time to show the client that vLLM is alive."""
        from vllm import SamplingParams, TokensPrompt
        from vllm.sampling_params import RequestOutputKind

        for number, member, prompt, options in submissions:
            sampling = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **options)
            # Either every request has an adapter or none has, because vLLM can apply another request's
            # adapter to a request without one.
            adapter = self._adapters[member] if self._adapters else None
            self._engine.add_request(
                str(number), TokensPrompt(prompt_token_ids=prompt), sampling, lora_request=adapter
            )
        finished: list[Any] = []
        deadline = time.monotonic() + _REPORT_SECONDS
        while not finished and time.monotonic() < deadline:
            if not self._engine.has_unfinished_requests():
                raise RuntimeError("it dropped a request")
            finished = [output for output in self._engine.step() if output.finished]
            self._passes = 0 if finished else self._passes + 1
            if self._passes > _IDLE_CONTEXTS * self._context:
                raise RuntimeError("it keeps working and finishes no request")
        return [*map(_convert, finished)]


def _convert(output: Any) -> Output:
    def chosen(tokens: Any, tables: Any) -> list[float]:
        return [table[token].logprob for token, table in zip(tokens, tables or (), strict=False) if table]

    (reply,) = output.outputs
    if reply.finish_reason not in ("stop", "length"):
        raise RuntimeError(f'a request ended with "{reply.finish_reason}"')
    prompt = chosen(output.prompt_token_ids, output.prompt_logprobs)
    log_probs = chosen(reply.token_ids, reply.logprobs)
    return Output(int(output.request_id), list(reply.token_ids), log_probs, prompt)


def serve(connection: Connection) -> None:
    server = Server()
    while True:
        method, arguments = connection.recv()
        try:
            answer = getattr(server, method)(*arguments)
        except Exception as error:
            traceback.print_exc()  # the end of the log is shown with the error
            answer = RuntimeError(f"{type(error).__name__}: {error}"[:2000])
        connection.send(answer)
