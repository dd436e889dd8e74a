"""Population based training (Jaderberg et al. 2017, arXiv 1711.09846)."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from covey.evolution.openes import OpenEs
from covey.evolution.strategy import portion
from covey.hybrid.pbt.search_space import HyperparameterSpace, checked, default
from covey.lazy import np
from covey.recipe.composite import Hybrid, built, part_class
from covey.recipe.es import Population
from covey.recipe.loading import Tables
from covey.recipe.settings import MethodSettings, Real, Whole
from covey.rl.learner import Learner

_SELECTIONS = 20  # in a learner's default budget
_ES_INTERVAL = 5  # generations


class Roster(NamedTuple):
    """The population before or after a selection, with a row for each member."""

    parents: Any  # the member whose training state each one continues from
    settings: Any  # [members, settings], in the order of `space.names`
    velocity: Any  # shaped like `settings`; it starts at 0, and is saved for rules that need a memory


class PbtSettings(Hybrid):
    """Members train side by side, each with its own settings. A subclass defines `select`."""

    trainer: ClassVar[str] = "covey.hybrid.pbt.trainer:PbtTrainer"

    population: Population = 8
    interval: Whole = Field(ge=1, le=2**31 - 1)
    """The number of steps between two selections. The default gives 20 in the learner's default budget."""
    episodes: Whole = Field(4, ge=1, le=10_000)
    """The number of episodes that score each member for a selection. They are never the evaluation's."""
    patience: Whole = Field(3, ge=0, le=1000)
    """A member is replaced only after this many selections clearly behind its parent. 0, the default for a
    class of your own, carries out every replacement at once.
    """
    selection: bool = True
    """False gives a baseline: members keep their own weights and settings, and the model is the best one."""
    search: dict[str, tuple[float, float]]
    """The range of each searched setting, as in {lr = [1e-4, 1e-2]}."""
    learner: MethodSettings
    """The method that each member trains with: any RL learner, or "openes"."""

    @classmethod
    def completed(cls, table: Tables, model: Tables) -> Tables:
        names = 'any RL learner, such as "ppo", or "openes"'
        inner, given = part_class(table, "learner", "ppo", lambda x: issubclass(x, Learner | OpenEs), names)
        plain = built(inner, "learner", given, {}, {})
        search = checked(table.get("search", default(plain.name, given)), plain)
        taken = {key: f"method.search.{key} gives each member its own" for key in search}
        learner = built(inner, "learner", given, inner.completed({}, model), taken)
        steps = isinstance(learner, Learner) and learner.steps_for(learner.default_samples // _SELECTIONS)
        is_shipped = cls.__module__.startswith("covey.")
        own = {} if is_shipped or "patience" in inspect.get_annotations(cls) else {"patience": 0}
        return {"interval": steps or _ES_INTERVAL} | own | table | {"search": search, "learner": learner}

    @property
    def episodes_per_step(self) -> int:
        return self.population * max(self.episodes, self.learner.episodes_per_step)

    @property
    def persistent_envs(self) -> int:
        return self.population * self.learner.persistent_envs

    @property
    def space(self) -> HyperparameterSpace:
        return HyperparameterSpace(self.search)

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        return {"budget": {"steps": _SELECTIONS * self.interval}, "eval": {"every": 2 * self.interval}}

    @abstractmethod
    def select(self, roster: Roster, fitness: Any, rng: np.random.Generator) -> Roster:
        """Exploit and explore. Each member starts as its own parent, and one that failed has fitness -inf."""


class Pbt(PbtSettings):
    """PBT: the worst members copy one of the best, and perturb its settings.

    Args:
        population: The number of members.
        interval: The number of steps between two selections.
        episodes: The number of episodes that score each member for a selection.
        patience: The number of selections that a member must be clearly behind before it is replaced.
        selection: False turns selection off, as a baseline.
        search: The range of each searched setting.
        learner: The method that each member trains with.
        truncation: The share of members that are replaced.
        perturbation: The largest relative change to a copied setting.

    Example:
        Override `select` for a rule of your own; see docs/hybrids.md.

        >>> import covey
        >>> class CopyTheBest(covey.Pbt):
        ...     def select(self, roster, fitness, rng):
        ...         best = fitness.argmax()
        ...         roster.parents[:] = best
        ...         factors = rng.uniform(0.8, 1.2, roster.settings.shape)
        ...         return roster._replace(settings=self.space.multiplied(roster.settings[best], factors))
    """

    truncation: Real = Field(0.2, gt=0, le=0.5)
    """The share of members that are replaced, and the share that they copy from. Each has at least one."""
    perturbation: Real = Field(0.2, ge=0, lt=1)
    """Each copied setting is multiplied by a random factor within this distance of 1."""

    def select(self, roster: Roster, fitness: Any, rng: np.random.Generator) -> Roster:
        count = min(portion(self.truncation, self.population), self.population // 2)
        order = np.lexsort((rng.random(self.population), fitness))
        worst, best = order[:count], rng.choice(order[-count:], count)
        worst, best = (x[fitness[worst] < fitness[best]] for x in (worst, best))  # a tie replaces no one
        factors = 1 + self.perturbation * rng.uniform(-1, 1, roster.settings[best].shape)
        roster.parents[worst] = best
        roster.settings[worst] = self.space.multiplied(roster.settings[best], factors)
        return roster
