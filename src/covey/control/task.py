"""An open control task: its backend, its initial policy, and evaluation."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from covey import seeds, usercode
from covey.control.envs import atari, registry
from covey.control.envs.batched import IsJaxEnv
from covey.control.host.pool import WorkerPool
from covey.control.initial_policy import checked_policy, new_policy
from covey.control.policy.policy import Policy
from covey.control.rollout.backend import RolloutBackend, Weights
from covey.control.rollout.types import Cutoff, Episodes
from covey.errors import UsageError
from covey.recipe.settings import HOST_ONLY, EnvironmentSettings, Recipe
from covey.reference import DEVICE_PREFIXES
from covey.run.protocols import Evaluation, divided

if TYPE_CHECKING:
    from covey.control.device.backend import DeviceBackend

log = logging.getLogger(__name__)


class ControlTask:
    packages: tuple[str, ...] = ("gymnasium", "jax", "jaxlib", "mujoco", "numpy", "optax")

    def __init__(self, recipe: Recipe, directory: Path) -> None:
        assert isinstance(recipe.task, EnvironmentSettings)  # the catalog pairs them
        self._recipe = recipe
        self.device: DeviceBackend | None = None  # None on the host
        self._backend = self._open(recipe.task, directory)
        self.description, self.files = self._backend.description, self._backend.files
        if recipe.task.draft and not self.description.drafts:
            self.close()
            raise UsageError(
                f"{recipe.task.name} has no draft physics. Those are for MuJoCo tasks on the CPU that "
                "integrate with RK4, and for robots whose timestep is shorter than their contacts need. "
                "Leave task.draft out."
            )
        self.survival_bonus, self.population_evaluator = (
            self._backend.survival_bonus,
            self._backend.population_evaluator,
        )
        self.progress = 1.0  # of the curriculum, in training episodes
        self.supervisors = ["covey.control.drafting:DraftTrainer"] * recipe.task.draft
        if self.description.curriculum_samples:
            self.supervisors.append("covey.control.curriculum:CurriculumTrainer")
        self.versions: dict[str, str] = self.device.versions if self.device else {}
        self._imposed_limit = self.description.imposed_limit
        if recipe.task.name.startswith(atari.PREFIX):
            self.packages += ("ale-py",)
        if recipe.task.name.startswith(("mjx:", "playground:")):
            self.packages += ("mujoco-mjx",)
        if recipe.task.name.startswith("playground:"):
            self.packages += ("playground",)

    @property
    def pool(self) -> WorkerPool:
        assert isinstance(self._backend, WorkerPool), "a device task has no workers"
        return self._backend

    @staticmethod
    def check(settings: EnvironmentSettings) -> None:
        """Refuse a task that does not exist, as far as can be told without running the user's code."""
        if settings.name.startswith(DEVICE_PREFIXES):
            from covey.control.jax_envs.registry import check  # late, so that a host task never imports JAX

            check(settings)
        else:
            registry.find(settings)

    def first_model(self, start: Policy | None) -> Policy:
        recipe, backend = self._recipe, self._backend
        if start and start.architecture.actions == self.description.accepted_actions:
            # The policy leaves clipping to the environment's ClipAction.
            backend.description = replace(self.description, actions=start.architecture.actions)
        policy = new_policy(recipe, backend) if start is None else checked_policy(recipe, backend, start)
        self.description = backend.description
        if code := policy.architecture.code():
            self.files = sorted({*self.files, *usercode.imported_with(code.reference.file)})
            self.packages += ("onnxruntime",)
        return policy

    def training_seeds(self, step: int, episodes: int) -> NDArray[np.int64]:
        """Return the seeds of an ES step's episodes, which all members share."""
        starts = seeds.training_seeds(self._recipe.seed, step, episodes)
        return seeds.staged(starts, self.progress) if self.progress < 1 else starts

    def play(
        self,
        policy: Policy,
        starts: NDArray[np.int64],
        weights: Weights | None = None,
        observe: bool = False,
        cutoff: Cutoff | None = None,
        draft: int | None = None,
        measure: bool = False,
    ) -> Episodes:
        episodes = self._backend.play(policy, starts, weights, observe, cutoff, draft, measure)
        if episodes.length.max() == self._imposed_limit:
            log.warning(
                f"The environment has no time limit, so an episode was cut at {self._imposed_limit:,} steps. "
                "task.args.max_episode_steps sets another."
            )
            self._imposed_limit = None  # warn only once
        return episodes

    def evaluate(self, model: Policy) -> Evaluation:
        return self.merge_evaluations(self.evaluate_shard(model, range(self._recipe.eval.episodes)))

    def partition(self, workers: int) -> list[range]:
        return divided(self._recipe.eval.episodes, 1 if self.device else workers)

    def evaluate_shard(self, model: Policy, episodes: range) -> Episodes:
        starts = seeds.evaluation_seeds(self._recipe.eval.seed, episodes.stop)[episodes.start :]
        played = self.play(model, starts, draft=0, measure=True)
        if isinstance(self._backend, WorkerPool):
            # The best episode is the likeliest to have reached a state that random actions do not.
            best = int(starts[played.reward.argmax()])
            self._backend.audit(model if played.succeeded.all() else None, best)
        return played

    def merge_evaluations(self, *shards: Episodes) -> Evaluation:
        episodes = Episodes.joined(shards)
        return Evaluation.of(episodes.reward.tolist(), episodes.summary(self.description.parts))

    def close(self) -> None:
        self._backend.close()

    def _open(self, settings: EnvironmentSettings, directory: Path) -> RolloutBackend:
        compute = self._recipe.compute
        most = max(self._recipe.method.episodes_per_step, self._recipe.eval.episodes)
        persistent = self._recipe.method.persistent_envs
        if not settings.name.startswith(DEVICE_PREFIXES):
            with suppress(IsJaxEnv):
                pool = WorkerPool(registry.find(settings), settings, compute, most, persistent, directory)
                if not self._recipe.device_unused:
                    return pool
                pool.close()
                raise UsageError(HOST_ONLY)
        from covey.control.device.backend import DeviceBackend  # late, so that a host task never imports JAX

        self.device = DeviceBackend(settings, compute, directory, most, persistent)
        return self.device
