"""What a language task is: problems, and a generator that plays one of them with the model."""

import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol, Self

from pydantic import Field

from covey.llm.graders.thinking import Marks
from covey.recipe.settings import TaskSettings, Whole

Message = dict[str, Any]  # {"role": ..., "content": ...}
Prompt = str | list[Message]  # a string is one message from the user
Reward = float | Mapping[str, float | None] | None  # parts are summed; None is "does not apply"
MaxTokens = Annotated[Whole, Field(ge=1, le=1_000_000, description="The most tokens in one reply.")]

# The metrics that evaluations and trainers log themselves, beside a task's figures.
_RESERVED = {"reward", "stderr", "episodes", "failed", "length", "truncated", "turns", "kl"}
_RESERVED |= {"max", "std", "flat", "lr", "inference", "variety", "scatter", "sigma", "moved"}
_RESERVED |= {"agreement", "stride"}
_RESERVED |= {"groups", "qualified", "entropy", "loss", "clipped", "grad_norm", "updates", "diverged"}
_RESERVED |= {"es", "update_norm", "es_distance", "dapo_distance", "cosine", "total_cosine"}


class Reply(str):
    """The text of one of the model's turns, with any special tokens but the one that stopped it."""

    token_ids: Sequence[int]  # as sampled, with the stop token
    truncated: bool  # cut off by task.max_tokens or by the context
    after_thinking: str  # the text to grade; empty if the model never finished thinking
    figures: dict[str, float]

    def __new__(
        cls,
        text: str,
        token_ids: Sequence[int] = (),
        truncated: bool = False,
        after_thinking: str | None = None,
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.token_ids, reply.truncated, reply.figures = token_ids, truncated, {}
        reply.after_thinking = Marks().answer(text) if after_thinking is None else after_thinking
        return reply

    def note(self, **figures: float | None) -> None:
        """Record figures about this turn for the metrics. They do not change the reward.

        An episode's `exact` is the last one noted. Any other figure is averaged over its turns. An episode
        that never notes `exact` or `format` counts as 0 there; note None where a figure does not apply.
        """
        if taken := sorted(figures.keys() & _RESERVED):
            raise ValueError(f'"{taken[0]}" is one of Covey\'s own metrics. Note it under another name.')
        self.figures |= {name: math.nan if value is None else float(value) for name, value in figures.items()}


class Conversation(list[Message]):
    """A prompt that takes the place of all the earlier messages.

    Its `arguments`, such as `tools`, go to the chat template for this turn and the later ones.
    """

    def __init__(self, messages: Iterable[Message], arguments: Mapping[str, Any] | None = None) -> None:
        super().__init__(messages)
        self.arguments = dict(arguments or {})


class Later:
    """Yielded by an episode that works in the background. It is sent None when the batch has run dry."""


class Alive:
    """Yielded by such an episode while it waits. It goes on at once, with task.timeout begun afresh."""


# Yields what to say, is sent the model's reply, and returns the reward.
Play = Generator[Prompt, Reply, Reward]
# From a problem's data and the last reply of each of its episodes, to more parts of each one's reward.
GradeGroup = Callable[[Any, Sequence[Reply]], Sequence[Mapping[str, float | None]]]


class Problem(NamedTuple):
    label: str  # how a message names it, such as "row 12 of train.csv"
    data: Any  # plain data; each episode plays a copy


class Problems(Protocol):
    """Each method is a pure function of its arguments. No training problem is ever evaluated on.

    A problem's key is a digest that it shares with its twins, as `twins.py` defines them.
    """

    def training(self, seed: int, step: int, count: int) -> list[Problem]:
        """Exactly `count` problems, repeating some if there are too few."""

    def evaluation(self, seed: int, count: int, without: Set[int] = frozenset()) -> list[Problem]:
        """`count` different problems, or all that there are, but none whose key could be among `without`."""

    def key(self, problem: Problem) -> int: ...

    def training_keys(self) -> frozenset[int]: ...

    def split_by_text(self) -> "Problems":
        """Split with no regard for twins, as they are for a run whose checkpoints hold no history."""

    def listed(self) -> Iterable[Problem]:
        """Every problem that is known beforehand, so that its prompt can be checked before training."""


@dataclass(frozen=True)
class TaskSource:
    """A task, opened."""

    problems: Problems
    play: Callable[[Any], Generator[Any, Any, Reward]]
    files: Sequence[Path] = ()  # the user's data, hashed into run.json
    packages: Sequence[str] = ()  # whose versions can change a reward
    background: int | None = None  # if its episodes yield `Later`, the most that may be under way
    close: Callable[[], None] = lambda: None
    grade_group: GradeGroup | None = None  # with it, `play` must return named parts, or an empty dict
    may_draw: bool = False  # whether `play` may use `random` or `np.random`, which each turn then seeds


class LanguageTaskSettings(TaskSettings):
    """A language task."""

    system: str | None = None
    """The system message, for prompts that bring none. Unset: the chat template's own, if it has one."""
    max_tokens: MaxTokens = 256

    @abstractmethod
    def open(self) -> TaskSource:
        """Read whatever the task needs, and raise `UsageError` for anything wrong with it."""

    def problems(self) -> Problems:
        """The task's problems alone, which are not to be played."""
        source = self.open()
        source.close()
        return source.problems
