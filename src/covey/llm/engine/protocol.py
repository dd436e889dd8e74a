"""What goes into an inference engine, and what comes out of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from covey.llm.model.multi_lora import MultiLora


class Members(NamedTuple):
    """Models that can share a batch: one set of weights in place of the base model's, and an adapter each."""

    weights: Mapping[str, Tensor]
    adapters: MultiLora | None = None


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the stop token
    log_probs: list[float] = field(default_factory=list)  # at temperature 1; vLLM may leave them out
    sampled_log_probs: list[float] = field(default_factory=list)  # at the temperature of the draw
    truncated: bool = False
    failed: bool = False  # the logits were not finite

    @property
    def content(self) -> list[int]:
        return self.tokens if self.truncated else self.tokens[:-1]


@dataclass(frozen=True)
class Request:
    member: int  # an index into the adapters
    prompt: Sequence[int]  # shorter than the context
    max_tokens: int
    then: Callable[[Completion], "Request | None"]  # takes the reply, and may ask for the next turn
    temperature: float = 0.0
    seed: str = ""


@dataclass
class Limits:
    rows: int
    memory: int  # bytes, for the rows' cache and logits
