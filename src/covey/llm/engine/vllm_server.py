"""The child process that runs vLLM. It answers one call at a time, so that no batch depends on timing."""

import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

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
        self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        self._context = int(self._engine.model_config.max_model_len)
        return self._context

    def load(self, folders: list[str]) -> None:
        """Replace the loaded adapters. Names and ids are never reused, because they key the prefix cache."""
        from vllm.lora.request import LoRARequest

        while self._adapters:
            self._engine.remove_lora(self._adapters.pop().lora_int_id)
        for folder in folders:
            self._loaded += 1
            self._adapters.append(LoRARequest(f"member-{self._loaded}", self._loaded, folder))
            self._engine.add_lora(self._adapters[-1])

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
