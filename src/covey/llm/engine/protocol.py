"""The `Engine` protocol, and the types that go into an engine and come out of it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from covey.errors import UsageError
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.chat import Chat
from covey.llm.model.choices import ChoiceTrie, Tokens
from covey.llm.model.lora import Lora
from covey.llm.model.multi_lora import MultiLora
from covey.llm.model.rope import Rope


class AdapterSource(Protocol):
    """The members' adapters, in a form that can be sent to the process that will use them."""

    def __len__(self) -> int: ...

    def diverged(self) -> Collection[int]:
        """Return the members whose adapters are not finite."""

    def adapter(self, member: int, device: torch.device) -> Lora: ...


class Members(NamedTuple):
    """Models that can share a batch. They have the same weights, and each has its own adapter."""

    weights: Mapping[str, Tensor]  # replace the base model's tensors of the same names
    adapters: MultiLora | None = None
    # If set, this model reads each episode's first prompt for all the members, up to its last token. It must
    # be the members without their noise, since an engine that cannot share a prompt lets each read its own.
    reader: "Members | None" = None
    openings: Mapping[int, Tokens] = {}  # by member: the `Request.opening` of each episode's first turn
    watched: bool = False  # whether hooks record the passes, which must then be plain ones with no idle rows
    source: AdapterSource | None = None  # in place of `adapters`, for vLLM


@dataclass
class Completion:
    """The tokens that an engine generated for one request.

    With choices, the model decides only the tokens at the positions in `allowed`, and the rest are forced.
    Only those tokens then have log-probabilities, which are renormalised over the tokens that were allowed.
    """

    tokens: list[int] = field(default_factory=list)  # including the stop token
    log_probs: list[float] = field(default_factory=list)  # at temperature 1; vLLM may leave them out
    sampled_log_probs: list[float] = field(
        default_factory=list
    )  # at the request's temperature, without its top_p
    truncated: bool = False
    failed: bool = False  # the logits were not finite
    overruled: list[int] = field(default_factory=list)  # the indices in `log_probs` that `opening` changed
    allowed: dict[int, Tokens] = field(default_factory=dict)  # by position in `tokens`; empty without choices
    text: str | None = None  # the choice, or what a `Watcher` returned; None for any other reply
    # If the adapters have noise, these two have an entry for each of `log_probs`: the features
    # [modules, rank] that led to the token, and the likeliest of the tokens that were not chosen.
    features: list[Tensor] = field(default_factory=list)
    rivals: list[int] = field(default_factory=list)

    @property
    def content(self) -> list[int]:
        """The tokens without the stop token, for a reply that has no `text`."""
        return self.tokens if self.truncated else self.tokens[:-1]

    def decoded(self, chat: Chat) -> str:
        """Return the reply's text."""
        return chat.decode(self.content) if self.text is None else self.text


class Watcher(Protocol):
    """Follows one reply as it grows, and may end it."""

    def final_text(self, tokens: Sequence[int]) -> str | None:
        """Return the reply's text if its newest token ends it, or else None. Call this for every token."""


@dataclass(frozen=True)
class Request:
    """A prompt for one member to complete."""

    member: int  # an index into the adapters
    prompt: Sequence[int]  # must pass `check_prompt`
    max_tokens: int
    on_complete: Callable[[Completion], "Request | None"]  # may return the request for the next turn
    temperature: float = 0.0
    seed: str = ""
    # The only replies allowed, whatever `max_tokens` is. All of a call's requests have choices, or none has.
    choices: ChoiceTrie | None = None
    stop: Watcher | None = None
    opening: Tokens = ()  # these replace the model's first decisions, wherever `choices` allows them
    top_p: float = 1.0


@dataclass
class Limits:
    """Bounds on one batch, which has a row for each running sequence."""

    rows: int
    memory: int  # bytes for the KV cache and the logits


class TurnToScore(NamedTuple):
    """A reply whose log-probabilities are wanted. All of a call's turns have `allowed`, or none has."""

    prompt: Sequence[int]
    reply: Sequence[int]
    allowed: Mapping[int, Tokens] | None = None  # as in `Completion`

    @property
    def positions(self) -> Collection[int]:
        """The positions in `reply` of the tokens to score, in order."""
        return self.allowed or range(len(self.reply))

    @property
    def tokens(self) -> list[int]:
        """What the model must read to predict the whole reply."""
        return [*self.prompt, *self.reply[:-1]]

    def pieces(self, rope: Rope) -> list["TurnToScore"]:
        """Divide the reply wherever generating it made the model read the whole text again."""
        cuts = [switch + 1 - len(self.prompt) for switch in rope.switches if rope.rereads]
        pieces = []
        for start, stop in pairwise(
            [0, *(cut for cut in cuts if 0 < cut < len(self.reply)), len(self.reply)]
        ):
            allowed = {at - start: x for at, x in (self.allowed or {}).items() if start <= at < stop}
            if allowed or not self.allowed:
                pieces.append(
                    TurnToScore([*self.prompt, *self.reply[:start]], self.reply[start:stop], allowed)
                )
        return pieces


Refill = Callable[[], Iterable[Request]]
PromptAndReply = tuple[Sequence[int], Sequence[int]] | TurnToScore


class Engine(Protocol):
    """Generates and scores tokens for many members in one batch."""

    network: CausalLM  # has no weights if the engine keeps its own copy and nothing needs gradients
    stops: frozenset[int]  # the tokens that end a reply
    limits: Limits  # a caller may lower these between calls

    def generate(self, members: Members, requests: Iterable[Request], refill: Refill = tuple) -> None:
        """Complete each request, and each further request that its `on_complete` returns.

        Whenever no request is left, the engine calls `refill`, and returns if that gives none. A sampled
        reply's random numbers must depend only on the request's seed, and the batches on no timing.
        """

    def log_probs(self, members: Members, turns: Sequence[PromptAndReply]) -> list[list[float]]:
        """Return the log-probability of each reply's tokens to score, under member 0, at temperature 1."""


def leaves_room(prompt: Sequence[int], network: CausalLM, choices: ChoiceTrie | None) -> bool:
    """Whether the model's context has room for a reply, which must be a whole one if there are choices."""
    return len(prompt) + (choices.longest if choices else 1) <= network.context


def check_prompt(
    prompt: Sequence[int], network: CausalLM, what: str, choices: ChoiceTrie | None = None
) -> None:
    """Refuse a prompt that no engine could complete. `what` names the prompt in the error message."""
    if max(prompt) >= network.vocabulary:
        raise UsageError(
            f"{what} has a token that the model lacks. Use the tokenizer that it was trained with."
        )
    if not leaves_room(prompt, network, choices):
        reply = "the longest of task.choices" if choices else "a reply"
        raise UsageError(
            f"{what} has {len(prompt):,} tokens, which leaves no room for {reply} in the model's context of "
            f"{network.context:,}. Shorten it, or use a model with a longer context."
        )
