"""A control task, open for work: its workers, a first policy for it, and evaluation."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey import seeds, usercode
from covey.control.envs import atari, registry
from covey.control.envs.batched import IsJaxEnv
from covey.control.host.pool import WorkerPool
from covey.control.initial_policy import checked_policy, new_policy
from covey.control.policy.policy import Policy
from covey.control.rollout.backend import RolloutBackend, Weights
from covey.control.rollout.types import Episodes
from covey.errors import UsageError
from covey.recipe.settings import HOST_ONLY, EnvironmentSettings, Recipe
from covey.reference import DEVICE_PREFIXES
from covey.run.protocols import Evaluation, divided

log = logging.getLogger(__name__)


class ControlTask:
    packages: tuple[str, ...] = ("gymnasium", "jax", "jaxlib", "mujoco", "numpy", "optax")

    def __init__(self, recipe: Recipe, directory: Path) -> None:
        assert isinstance(recipe.task, EnvironmentSettings)  # the catalog pairs them
        self._recipe = recipe
        self.device: Any = None  # the `DevicePlayer`, if the task runs compiled
        self._player = self._open(recipe.task, directory)
        self.description, self.files = self._player.description, self._player.files
        self.survival_bonus, self.contest = self._player.survival_bonus, self._player.contest
        self.versions: dict[str, str] = self.device.versions if self.device else {}
        self._imposed_limit = self.description.imposed_limit
        if recipe.task.name.startswith(atari.PREFIX):
            self.packages += ("ale-py",)
        if recipe.task.name.startswith(("mjx:", "playground:")):
            self.packages += ("mujoco-mjx", *["playground"] * recipe.task.name.startswith("playground:"))

    @property
    def pool(self) -> WorkerPool:
        assert isinstance(self._player, WorkerPool), "a device task has no workers"
        return self._player

    @staticmethod
    def check(settings: EnvironmentSettings) -> None:
        """Refuse a task that does not exist, as far as that shows without running the user's code."""
        if settings.name.startswith(DEVICE_PREFIXES):
            resolve_name("covey.control.jax_envs.registry:check")(settings)
        else:
            registry.find(settings)

    def first_model(self, start: Policy | None) -> Policy:
        recipe, player = self._recipe, self._player
        if start and start.architecture.actions == self.description.accepted_actions:
            # The policy leaves clipping to the environment's ClipAction.
            player.description = replace(self.description, actions=start.architecture.actions)
            self.description = player.description
        policy = new_policy(recipe, player) if start is None else checked_policy(recipe, player, start)
        if code := policy.architecture.code():
            self.files = sorted({*self.files, *usercode.imported_with(str(code.file))})
            self.packages += ("onnxruntime",)
        return policy

    def play(
        self,
        policy: Policy,
        starts: NDArray[np.int64],
        weights: Weights | None = None,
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
        return self.merge_evaluations(self.evaluate_shard(model, range(self._recipe.eval.episodes)))

    def partition(self, workers: int) -> list[range]:
        return divided(self._recipe.eval.episodes, 1 if self.device else workers)

    def evaluate_shard(self, model: Policy, episodes: range) -> Episodes:
        starts = seeds.evaluation_seeds(self._recipe.eval.seed, episodes.stop)[episodes.start :]
        played = self.play(model, starts)
        if isinstance(self._player, WorkerPool):
            # The best episode is the likeliest to have reached a state that random actions do not.
            best = int(starts[played.reward.argmax()])
            self._player.audit(model if played.whole.all() else None, best)
        return played

    def merge_evaluations(self, *examined: Episodes) -> Evaluation:
        episodes = Episodes.joined(examined)
        return Evaluation.of(episodes.reward.tolist(), episodes.summary(self.description.parts))

    def close(self) -> None:
        self._player.close()

    def _open(self, settings: EnvironmentSettings, directory: Path) -> RolloutBackend:
        compute = self._recipe.compute
        if not settings.name.startswith(DEVICE_PREFIXES):
            most = max(self._recipe.method.episodes_per_step, self._recipe.eval.episodes)
            with suppress(IsJaxEnv):
                pool = WorkerPool(
                    registry.find(settings),
                    settings,
                    compute,
                    most,
                    self._recipe.method.persistent_envs,
                    directory,
                )
                if not self._recipe.device_unused:
                    return pool
                pool.close()
                raise UsageError(HOST_ONLY)
        # By name, so that a host task never imports JAX.
        self.device = resolve_name("covey.control.device.backend:DeviceBackend")(settings, compute, directory)
        player: RolloutBackend = self.device
        return player
