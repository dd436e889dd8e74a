"""A control task, open for work: its workers, a first policy for it, and evaluation."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from covey import catalog, memory, seeds
from covey.control import sources
from covey.control.episodes import Episodes
from covey.control.policy import Architecture, Policy
from covey.control.pool import Pool, Rows
from covey.control.slots import Description, OnDevice
from covey.errors import UsageError
from covey.recipe.settings import HOST_ONLY, EnvironmentSettings, Recipe
from covey.recipe.validation import spell
from covey.run.protocols import Evaluation

log = logging.getLogger(__name__)


class Player(Protocol):
    """What plays episodes: a `Pool` of workers on the host, or a `DevicePlayer`."""

    description: Description
    files: list[Path]
    survival_bonus: float
    at_once: int  # the most episodes in play

    def play(
        self,
        policy: Policy,
        seeds: NDArray[np.int64],
        weights: Callable[[Rows], NDArray[np.float32]] | None = None,
        observe: bool = False,
    ) -> Episodes: ...

    def close(self) -> None: ...


class ControlTask:
    packages = ("gymnasium", "jax", "jaxlib", "mujoco", "numpy", "optax")

    def __init__(self, recipe: Recipe, directory: Path) -> None:
        assert isinstance(recipe.task, EnvironmentSettings)  # the catalog pairs them
        self._recipe = recipe
        self._played = recipe.method.episodes_per_step
        self.device: Any = None  # the `DevicePlayer`, if the task runs compiled
        self._player = self._open(recipe.task, directory)
        self.description, self.files = self._player.description, self._player.files
        self.survival_bonus = self._player.survival_bonus
        self.versions: dict[str, str] = self.device.versions if self.device else {}
        self._imposed_limit = self.description.imposed_limit

    @staticmethod
    def check(settings: EnvironmentSettings) -> None:
        """Refuse a task that does not exist, as far as that shows without running the user's code."""
        if settings.name.startswith(catalog.DEVICE_PREFIXES):
            resolve_name("covey.control.device.sources:check")(settings)
        else:
            sources.find(settings)

    def first_model(self, start: Policy | None) -> Policy:
        if start is not None:
            self._check_fit(start.architecture)
            self._check_memory(start.architecture)
            return start
        architecture = Architecture(
            observations=self.description.observations,
            actions=self.description.actions,
            **self._recipe.model.model_dump(exclude={"init"}),
        )
        self._check_memory(architecture)
        rng = np.random.default_rng(seeds.entropy(self._recipe.seed, seeds.Stream.WEIGHTS))
        return Policy.new(architecture, rng)

    def play(
        self,
        policy: Policy,
        starts: NDArray[np.int64],
        weights: Callable[[Rows], NDArray[np.float32]] | None = None,
        observe: bool = False,
    ) -> Episodes:
        episodes = self._player.play(policy, starts, weights, observe)
        if episodes.length.max() == self._imposed_limit:
            log.warning(
                f"The environment has no time limit, so an episode was cut at {self._imposed_limit:,} steps. "
                "task.args.max_episode_steps sets another."
            )
            self._imposed_limit = None  # say it once
        return episodes

    def evaluate(self, model: Policy) -> Evaluation:
        settings = self._recipe.eval
        episodes = self.play(model, seeds.evaluation_seeds(settings.seed, settings.episodes))
        return Evaluation.of(episodes.reward.tolist(), episodes.summary(self.description.parts))

    def close(self) -> None:
        self._player.close()

    def _open(self, settings: EnvironmentSettings, directory: Path) -> Player:
        compute = self._recipe.compute
        if not settings.name.startswith(catalog.DEVICE_PREFIXES):
            most = max(self._played, self._recipe.eval.episodes)
            with suppress(OnDevice):
                pool = Pool(sources.find(settings), settings, compute, most, directory)
                if compute.device in ("auto", "cpu"):
                    return pool
                pool.close()
                raise UsageError(HOST_ONLY)
        # By name, so that a host task never imports JAX.
        self.device = resolve_name("covey.control.device.player:DevicePlayer")(settings, compute, directory)
        player: Player = self.device
        return player

    def _check_fit(self, architecture: Architecture) -> None:
        for role in ("observations", "actions"):
            has, needs = getattr(architecture, role), getattr(self.description, role)
            if has != needs:
                raise UsageError(
                    f"The model's {role} are {has}, but those of {self._recipe.task.name} are {needs}. "
                    "Use a model that was trained on a task with the same spaces."
                )
        for key, value in self._recipe.model.model_dump(exclude_unset=True, exclude={"init"}).items():
            if (has := getattr(architecture, key)) != value:
                raise UsageError(
                    f"model.{key} = {spell(value)}, but the model to start from has {spell(has)}. "
                    f"Leave model.{key} out, or set it to that."
                )

    def _check_memory(self, architecture: Architecture) -> None:
        size, at_once = architecture.size(), min(self._player.at_once, self._played)
        # Weights in flight are built, pickled, received and compacted; moments are stored, then pooled.
        needed = 4 * size * (4 * at_once + 8) + 8 * self._played * (
            5 * architecture.observations.features + 16
        )
        if needed > (total := memory.total()):
            raise UsageError(
                f"A policy of {size:,} weights, in {self._played:,} episodes a step, needs about "
                f"{needed / 2**30:,.0f} GiB of memory, and this machine has {total / 2**30:.0f} GiB. "
                "Use a smaller model.hidden, method.population or compute.chunk."
            )
