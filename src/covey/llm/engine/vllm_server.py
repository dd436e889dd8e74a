"""The process that holds vLLM. It answers one call at a time, so the batches depend on no timing."""

import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

_REPORT_SECONDS = 1.0
_IDLE_CONTEXTS = 10  # each pass adds a token, so no request needs as many passes as so many contexts


class Server:
    def __init__(self) -> None:
        self._adapters: list[Any] = []
        self._loaded = self._passes = 0  # the passes since a request last ended

    def start(self, device: str, arguments: dict[str, Any]) -> int:
        """Returns the context that there is memory for."""
        from vllm import EngineArgs, LLMEngine
        from vllm.platforms import current_platform

        if (built := current_platform.device_type) != device:
            raise ValueError(f"this vLLM runs on {built or 'no device here'}, and compute.device is {device}")
        self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        self._context = int(self._engine.model_config.max_model_len)
        return self._context

    def load(self, folders: list[str]) -> None:
        """In place of the adapters before. No name or number comes twice: the prefix cache goes by them."""
        from vllm.lora.request import LoRARequest

        while self._adapters:
            self._engine.remove_lora(self._adapters.pop().lora_int_id)
        for folder in folders:
            self._loaded += 1
            self._adapters.append(LoRARequest(f"member-{self._loaded}", self._loaded, folder))
            self._engine.add_lora(self._adapters[-1])

    def advance(self, requests: list[tuple[int, int, list[int], dict[str, Any]]]) -> list[tuple[Any, ...]]:
        """Add requests, and work until some end: (number, tokens, their log chances, those of the prompt)."""
        from vllm import SamplingParams, TokensPrompt
        from vllm.sampling_params import RequestOutputKind

        for number, member, prompt, options in requests:
            sampling = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **options)
            # A batch has adapters for all its rows or for none: vLLM can give a row without one another's.
            adapter = self._adapters[member] if self._adapters else None
            self._engine.add_request(
                str(number), TokensPrompt(prompt_token_ids=prompt), sampling, lora_request=adapter
            )
        ended: list[Any] = []
        deadline = time.monotonic() + _REPORT_SECONDS
        while not ended and time.monotonic() < deadline:
            if not self._engine.has_unfinished_requests():
                raise RuntimeError("it dropped a request")
            ended = [output for output in self._engine.step() if output.finished]
            self._passes = 0 if ended else self._passes + 1
            if self._passes > _IDLE_CONTEXTS * self._context:
                raise RuntimeError("it keeps working and finishes no request")
        return [*map(_plain, ended)]


def _plain(output: Any) -> tuple[int, list[int], list[float], list[float]]:
    def chosen(tokens: Any, tables: Any) -> list[float]:
        return [table[token].logprob for token, table in zip(tokens, tables or (), strict=False) if table]

    (reply,) = output.outputs
    if reply.finish_reason not in ("stop", "length"):
        raise RuntimeError(f'a request ended with "{reply.finish_reason}"')
    prompt = chosen(output.prompt_token_ids, output.prompt_logprobs)
    return int(output.request_id), list(reply.token_ids), chosen(reply.token_ids, reply.logprobs), prompt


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
