"""One episode: a task's generator on one side, and a member's replies on the other."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from covey.errors import RunError
from covey.llm.engine.protocol import Completion, Request, check_prompt
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.chat import Arguments, Chat, Encoded, as_messages, with_system
from covey.llm.rollout.guard import Guard, TaskFailed
from covey.llm.tasks.chance import seeded
from covey.llm.tasks.protocol import Alive, Conversation, Later, Message, Problem, Reply, Reward

_MAX_TURNS = 1000
_NO_PROMPT = Encoded([], thinking=False)


@dataclass
class Turn:
    prompt: list[int]
    completion: Completion
    reply: Reply


@dataclass
class Episode:
    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    reward: float = math.nan  # until it ends well
    parts: dict[str, float] = field(default_factory=dict)
    omitted: frozenset[str] = frozenset()  # the parts that were None
    pending: Mapping[str, float | None] | None = None  # its parts so far, while it waits for its group's

    @property
    def length(self) -> int:
        return sum(len(turn.completion.tokens) for turn in self.turns)

    def settle(self, parts: Mapping[str, float | None], named: bool = True) -> None:
        """Add up the reward. The episode has failed if that is not finite, or if every part is None."""
        given = {name: value for name, value in parts.items() if value is not None}
        if math.isfinite(total := sum(given.values())):
            self.omitted = frozenset(parts.keys() - given.keys())
            if given:
                self.reward, self.parts = total, given if named else {}

    def brief(self) -> "Episode":
        """Only what ES and its metrics need: no text, prompts or probabilities."""
        turns = []
        for turn in self.turns:
            turns.append(Turn([], replace(turn.completion, log_probs=[], sampled_log_probs=[]), Reply("")))
            turns[-1].reply.figures = turn.reply.figures
        return replace(self, messages=[], turns=turns)


@dataclass
class Rules:
    """What the episodes of one step or evaluation share."""

    play: Callable[[Any], Generator[Any, Any, Reward]]
    guard: Guard
    encode: Callable[[list[Message], str, Arguments], Encoded]  # `chat.prompt`, behind a cache
    chat: Chat
    network: CausalLM
    system: str | None
    max_tokens: int
    temperature: float
    stop_on_error: bool
    grouped: bool  # whether the rest of a reward comes later, for a group of episodes at once
    may_draw: bool  # whether `play` may use the global generators
    seconds: float = 0.0  # spent here, and so not in inference
    paused: list["EpisodeRunner"] = field(default_factory=list)  # those that said `Later`


def next_requests(rules: Rules, unstarted: deque["EpisodeRunner"], most: int) -> list[Request]:
    """For an engine that has run dry. Episodes go on in a fixed order, whichever was ready first."""
    started = time.perf_counter()
    requests: list[Request] = []
    while not requests and (unstarted or rules.paused):
        fresh = [unstarted.popleft() for _ in range(min(len(unstarted), most - len(rules.paused)))]
        requests += filter(None, map(EpisodeRunner.go_on, fresh))
        paused, rules.paused = rules.paused, []
        requests += filter(None, map(EpisodeRunner.go_on, paused))
    rules.seconds += time.perf_counter() - started
    return requests


class EpisodeRunner:
    """Drives one episode: what its task says becomes a `Request`, whose reply goes back to the task."""

    def __init__(self, rules: Rules, problem: Problem, member: int, seed: str) -> None:
        self.episode = Episode()
        self._rules, self._problem, self._member, self._seed = rules, problem, member, seed
        self._play: Generator[Any, Any, Reward] | None = None
        self._arguments: Arguments = {}

    def go_on(self) -> Request | None:
        """Start, or wake from `Later`. None if the episode has ended or has paused again."""
        return self._advance(None)

    def _answered(self, prompt: Encoded, completion: Completion) -> Request | None:
        started = time.perf_counter()
        reply = self._record(prompt, completion)
        request = None if completion.failed else self._advance(reply)
        self._rules.seconds += time.perf_counter() - started
        return request

    def _record(self, prompt: Encoded, completion: Completion) -> Reply:
        chat = self._rules.chat
        text = chat.decode(completion.content)
        reply = Reply(text, completion.tokens, completion.truncated, chat.after_thinking(text, prompt))
        self.episode.turns.append(Turn(prompt.tokens, completion, reply))
        self.episode.messages.append({"role": "assistant", "content": str(reply)})
        return reply

    def _advance(self, reply: Reply | None) -> Request | None:
        rules, episode = self._rules, self.episode
        prompt = _NO_PROMPT
        while self._ask(reply):
            if len(prompt.tokens) < rules.network.context:  # else it has filled the context, and only grows
                prompt = rules.encode(episode.messages, self._problem.label, self._arguments)
            if not episode.turns:
                check_prompt(prompt.tokens, rules.network, f"The prompt of {self._problem.label}")
            if len(prompt.tokens) < rules.network.context:
                seed = f"{self._seed} {len(episode.turns)}"
                return Request(
                    self._member,
                    prompt.tokens,
                    rules.max_tokens,
                    partial(self._answered, prompt),
                    rules.temperature,
                    seed,
                )
            reply = self._record(_NO_PROMPT, Completion(truncated=True))
        return None

    def _ask(self, reply: Reply | None) -> bool:
        """Give the task the reply, and say whether it has more to ask now."""
        try:
            while (asks := self._send(reply)) is None:
                pass
            return asks
        except TaskFailed as failure:
            if not self._rules.stop_on_error:
                return False
            after = "" if reply is None else f", after the reply {str(reply)[:200]!r}"
            raise task_failed(self._problem, after, failure) from None

    def _send(self, reply: Reply | None) -> bool | None:
        """As `_ask`, but None if the task said only that it is `Alive`."""
        seed = f"{self._seed} {self._member} {len(self.episode.turns)}"
        with self._rules.guard(), seeded(seed) if self._rules.may_draw else nullcontext():
            if len(self.episode.turns) > _MAX_TURNS:
                raise RuntimeError(f"play has not returned after {_MAX_TURNS:,} turns")
            try:
                said = self._first() if self._play is None else self._play.send(reply)
            except StopIteration as end:
                self._finish(end.value)
                return False
            if isinstance(said, Alive):
                return None
            if isinstance(said, Later):
                self._rules.paused.append(self)
                return False
            earlier = self.episode.messages
            if isinstance(said, Conversation):
                earlier, self._arguments = [], said.arguments
            self.episode.messages = with_system(earlier + as_messages(said), self._rules.system)
            return True

    def _first(self) -> Any:
        self._play = self._rules.play(copy.deepcopy(self._problem.data))
        if not hasattr(self._play, "send"):
            raise TypeError("play must be a generator: `reply = yield prompt`, then `return reward`")
        return next(self._play)

    def _finish(self, result: Any) -> None:
        named = isinstance(result, Mapping)
        parts = {str(name): value for name, value in result.items()} if named else {"": result}
        if not all(value is None or hasattr(value, "__float__") for value in parts.values()):
            raise TypeError(f"play must return a number or a dict of named numbers, not {result!r:.200}")
        parts = {name: None if value is None else float(value) for name, value in parts.items()}
        if self._rules.grouped:
            self.episode.pending = parts
        else:
            self.episode.settle(parts, named)


def task_failed(problem: Problem, when: str, failure: TaskFailed) -> RunError:
    return RunError(
        f"The task failed on {problem.label}{when}.\n{failure}\n"
        'Mend it, or set task.on_error = "rank-last" to count such episodes and go on.'
    )
