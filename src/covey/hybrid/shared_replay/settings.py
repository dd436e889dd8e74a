"""The base of ERL and CEM-RL: a population and an off-policy learner that share one replay buffer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from covey import catalog
from covey.errors import UsageError
from covey.evolution.strategy import Mirrored, Strategy
from covey.lazy import jax
from covey.recipe.composite import Hybrid, built, part_class
from covey.recipe.es import Population, unpaired
from covey.recipe.loading import Tables
from covey.recipe.settings import AnyCase, Whole
from covey.rl.learner import Metrics
from covey.rl.learners.off_policy import ReplayLearner

# Takes a function like a learner's `update` and a state, and runs it on this generation's batches.
Repeat = Callable[[Any, Any], tuple[Any, Metrics]]

_REFITTING = ("ga", "cem", "vanilla-es", "openes")  # these can update from members that they did not make
_UNUSED = {
    "envs": "members play whole episodes",
    "rollout": "members play whole episodes",
    "updates": "method.updates counts them",
}
_NOISY = dict.fromkeys(("noise", "random_warmup"), "members add no noise")


class SharedReplay(Hybrid):
    trainer: ClassVar[str] = "covey.hybrid.shared_replay.trainer:SharedReplayTrainer"
    learner_kind: ClassVar[tuple[type[ReplayLearner], str]]  # the learners that fit, and their names
    strategy_defaults: ClassVar[dict[str, Tables]]  # by name; the first is the default strategy
    explores: ClassVar[bool]  # whether the learner's own actor also runs an episode, with noise

    population: Population = 10
    updates: Annotated[Annotated[Whole, Field(ge=1, le=10_000_000)] | Literal["dynamic"], AnyCase] = "dynamic"
    """The number of gradient updates in a generation, or "dynamic" for one per sample of the previous one."""
    learner: ReplayLearner
    """The off-policy RL learner."""
    strategy: Strategy
    """The evolution strategy: "ga", "cem", "vanilla-es" or "openes"."""

    @classmethod
    def completed(cls, table: Tables, model: Tables) -> Tables:
        kind, names = cls.learner_kind
        unused = _UNUSED if cls.explores else _UNUSED | _NOISY
        learner, given = part_class(table, "learner", "td3", lambda x: issubclass(x, kind), names)
        parts = {"learner": built(learner, "learner", given, learner.completed({}, model), unused)}

        refitting = [resolve_name(catalog.STRATEGIES[name]) for name in _REFITTING]
        default, names = next(iter(cls.strategy_defaults)), ", ".join(f'"{name}"' for name in _REFITTING)
        strategy, given = part_class(table, "strategy", default, refitting.__contains__, f"one of {names}")
        if "population" in given:
            if table.get("population", size := given.pop("population")) != size:
                raise UsageError("method.strategy.population is method.population. Set only one of them.")
            parts["population"] = size
        defaults = cls.strategy_defaults.get(given["name"], {})
        return table | parts | {"strategy": built(strategy, "strategy", given, defaults, {"population": ""})}

    @model_validator(mode="after")
    def _whole_pairs(self) -> Self:
        if isinstance(self.strategy, Mirrored) and self.population % 2:
            raise ValueError(f"method.population = {self.population}: {unpaired(self.population)}.")
        return self

    @property
    def sized_strategy(self) -> Any:
        """The strategy with this method's population."""
        return self.strategy.model_copy(update={"population": self.population})

    @property
    def episodes_per_step(self) -> int:
        return self.population * self.strategy.episodes

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        return {"budget": {"samples": 100_000}, "eval": {"every": 5}}

    @property
    @abstractmethod
    def rl_actors(self) -> int:
        """How many members RL's actors can replace. They come last, since a GA's elites come first."""

    def injects(self, step: int) -> bool:
        """Tell whether RL's actors replace members in this step."""
        return True

    @abstractmethod
    def train_actors(
        self, learner: Any, state: Any, members: jax.Array, repeat: Repeat
    ) -> tuple[Any, jax.Array, Metrics]:
        """Return the learner's next state, the weights that should replace `members`, and metrics."""
