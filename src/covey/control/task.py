"""A control task, open for work: its workers, a first policy for it, and evaluation."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from covey import catalog, memory, seeds, usercode
from covey.control import atari, sources
from covey.control.episodes import Episodes
from covey.control.networks import tracing
from covey.control.networks.conv import Conv
from covey.control.networks.own import Own
from covey.control.networks.protocol import Network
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

    def sample(self, count: int, seed: int) -> NDArray[Any]:
        """Features [count, features] of observations under random actions."""

    def close(self) -> None: ...


class ControlTask:
    packages: tuple[str, ...] = ("gymnasium", "jax", "jaxlib", "mujoco", "numpy", "optax")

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
        if recipe.task.name.startswith(atari.PREFIX):
            self.packages += ("ale-py",)

    @staticmethod
    def check(settings: EnvironmentSettings) -> None:
        """Refuse a task that does not exist, as far as that shows without running the user's code."""
        if settings.name.startswith(catalog.DEVICE_PREFIXES):
            resolve_name("covey.control.device.sources:check")(settings)
        else:
            sources.find(settings)

    def first_model(self, start: Policy | None) -> Policy:
        policy = self._new_policy() if start is None else self._fitting(start)
        if code := policy.architecture.code():
            self.files = sorted({*self.files, *usercode.imported_with(str(code.file))})
            self.packages += ("onnxruntime",)
        return policy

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

    def _new_policy(self) -> Policy:
        observations, frozen = self.description.observations, {}
        settings = self._recipe.model.model_dump(exclude={"init"})
        architecture = Architecture.of(observations, self.description.actions, **settings)
        if code := architecture.code():
            frozen["graph"] = np.frombuffer(tracing.trace(code), np.uint8)
        self._check_memory(architecture, architecture.make_network(frozen))
        if architecture.conv:
            seed = seeds.entropy(self._recipe.seed, seeds.Stream.WEIGHTS, 1).generate_state(1)[0] // 2
            reference = self._player.sample(architecture.reference, int(seed))
            frozen["reference"] = np.asarray(reference, observations.dtype)
        rng = np.random.default_rng(seeds.entropy(self._recipe.seed, seeds.Stream.WEIGHTS))
        return Policy.new(architecture, rng, **frozen)

    def _fitting(self, start: Policy) -> Policy:
        architecture = start.architecture
        # Pixels or floats, observations of one shape are the same to a policy.
        seen = architecture.observations.model_copy(update={"dtype": self.description.observations.dtype})
        for role, has in (("observations", seen), ("actions", architecture.actions)):
            if has != (needs := getattr(self.description, role)):
                raise UsageError(
                    f"The model's {role} are {has}, but those of {self._recipe.task.name} are {needs}. "
                    "Use a model that was trained on a task with the same spaces."
                )
        given = self._recipe.model.model_dump(exclude_unset=True, exclude_none=True, exclude={"init"})
        if given.get("network") == "auto":
            del given["network"]
        if architecture.conv:
            given.pop("normalize", None)
        if architecture.code() and given.get("network") not in ("mlp", "conv"):
            start = self._with_code(
                start, {key: given.pop(key) for key in ("network", "args") if key in given}
            )
        given.pop("args", None)  # empty, if it is still here
        for key, value in given.items():
            if (has := getattr(architecture, key)) != value:
                raise UsageError(
                    f"model.{key} = {spell(value)}, but the model to start from has {spell(has)}. "
                    f"Leave model.{key} out, or set it to that."
                )
        self._check_memory(architecture, start.network)
        return start

    def _with_code(self, start: Policy, named: dict[str, Any]) -> Policy:
        """A policy with a network of the user's own, whose code is checked if it is named or will be run."""
        policy = replace(start, architecture=Architecture(**dict(start.architecture) | named))
        assert isinstance(policy.network, Own)
        code, moved = policy.network.code, policy.architecture != start.architecture
        if (self.device or moved or (named and code.file.is_file())) and not tracing.agrees(policy.network):
            raise code.fault(
                "does not compute what the model was saved with. Restore that file and its model.args, or "
                "train a new model."
            )
        return policy

    def _check_memory(self, architecture: Architecture, network: Network) -> None:
        size, at_once = network.size, min(self._player.at_once, self._played)
        # Weights in flight are built, pickled, received and compacted; moments are stored, then pooled.
        needed = 4 * size * (4 * at_once + 8) + 8 * self._played * (
            5 * architecture.observations.features * architecture.normalize + 16
        )
        keys = "model.args" if isinstance(network, Own) else "model.hidden"
        if isinstance(network, Conv):
            # In each worker, one member at a time takes the reference batch through its layers.
            passes = self._player.processes if isinstance(self._player, Pool) else at_once
            image = architecture.observations.features + network.workspace
            needed += 4 * passes * architecture.reference * image
            keys += ", model.conv, model.reference"
        if needed > (total := memory.total()):
            raise UsageError(
                f"A policy of {size:,} weights, in {self._played:,} episodes a step, needs about "
                f"{needed / 2**30:,.0f} GiB of memory, and this machine has {total / 2**30:.0f} GiB. "
                f"Use a smaller {keys}, method.population or compute.chunk."
            )
