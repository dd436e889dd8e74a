"""The `RolloutBackend` for a `JaxEnv`: its devices, and the programs that play its episodes."""

from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey.control.device.compilation import Program
from covey.control.device.episodes import EpisodeSums, features, start
from covey.control.device.hardware import find_devices
from covey.control.device.physics import open_task
from covey.control.device.population import PopulationSpec, RecordingEvaluator, RewardEvaluator, evaluate
from covey.control.device.stacked import Stacked
from covey.control.envs.layout import Layout
from covey.control.policy.distributions import Exploration
from covey.control.policy.policy import Architecture, Params, Policy, Standardizer
from covey.control.rollout.backend import PopulationEvaluator, Weights
from covey.control.rollout.types import Cutoff, Episodes
from covey.errors import UsageError
from covey.recipe.settings import ComputeSettings, EnvironmentSettings
from covey.system import signals

# The episodes in one device's batch, and the total number of values that their members may hold. On a CPU the
# values should fit in the cache, and few episodes should wait for the longest. A GPU should be filled.
_CPU_CHUNK, _GPU_CHUNK = (64, 2**19), (16_384, 2**28)
SHARED_BATCH = 128  # the batch for episodes that share their matrices, whose products gain from more rows
_SAMPLE_STEPS = 200


class DeviceBackend:
    def __init__(
        self,
        task: EnvironmentSettings,
        compute: ComputeSettings,
        directory: Path,
        episodes: int,
        persistent: int,
    ) -> None:
        """A step plays up to `episodes` whole episodes, and RL keeps `persistent` going between steps."""
        self.devices = find_devices(compute)
        batch = max(min(episodes, max(compute.chunk or 0, _GPU_CHUNK[0])), persistent, 2)
        with signals.immediate(), chdir(directory), jax.default_device(self.devices[0]):
            self.env, self.description, self.files, self.on_warp = open_task(
                task, compute, self.devices[0], batch
            )
        self.original = self.env  # whatever `arrange` wraps it in
        self.survival_bonus = self.description.survival_bonus
        self.versions = {"device": f"{len(self.devices)} x {self.devices[0].device_kind}"}
        self.versions |= {"warp-lang": version("warp-lang")} if self.on_warp else {}
        self.at_once = 1  # a program checks its own memory, which the compiler knows exactly
        self._chunk = compute.chunk
        self._programs: dict[tuple[Architecture, int, bool, bool, bool], Program] = {}

    def arrange(self, layout: Layout) -> None:
        if layout.mask:
            raise UsageError("The model was trained with an action mask, and a device task has none.")
        self.description = self.description.arranged(layout)
        self.env = Stacked(self.original, layout) if layout.history > 1 else self.original

    def chunk(self, episodes: int, numbers: int, least: int = 0) -> int:
        """Return how many members to play at once, if each has `episodes` and holds `numbers` values."""
        rows, capacity = _CPU_CHUNK if self.devices[0].platform == "cpu" else _GPU_CHUNK
        return max(
            1,
            self._chunk // episodes
            if self._chunk
            else min(max(rows, least) // episodes, capacity // numbers),
        )

    def play(
        self,
        policy: Policy,
        seeds: NDArray[np.int64],
        weights: Weights | None = None,
        observe: bool = False,
        cutoff: Cutoff | None = None,
        draft: int | None = None,
        measure: bool = False,
    ) -> Episodes:
        spec = PopulationSpec(self.env, self.description, policy, len(seeds), 1, observe)
        chunk = self.chunk(1, policy.weights.size) if weights else self.chunk(1, 1, SHARED_BATCH)

        def episodes(own: Array, standardizer: Standardizer, seeds: Array) -> EpisodeSums:
            shared = None if weights else policy.params(own[None], standardizer)

            def make_members(rows: Array) -> tuple[Params, Any]:
                return shared or spec.params(own[rows], standardizer), start(self.env, seeds[rows])

            return evaluate(
                self.env, self.description, policy, make_members, len(seeds), chunk, observe, measure=measure
            )

        own = weights(np.arange(len(seeds))) if weights else policy.weights
        arguments = own, policy.standardizer, seeds.astype(np.uint32)
        if (kind := (policy.architecture, len(seeds), bool(weights), observe, measure)) not in self._programs:
            self._programs[kind] = Program(episodes, self.devices[: len(seeds)], *arguments)
        totals: EpisodeSums = self._programs[kind](*arguments)
        return totals.episodes(self.description.figures if measure else ())

    def population_evaluator(
        self, policy: Policy, members: int, episodes: int, observe: bool, record: Exploration | None = None
    ) -> PopulationEvaluator:
        spec = PopulationSpec(self.env, self.description, policy, members, episodes, observe)
        if record is None:
            return RewardEvaluator(spec, self.devices, self.chunk(episodes, policy.weights.size))
        return RecordingEvaluator(spec, self.devices[0], record)

    def sample(self, count: int, seed: int) -> NDArray[Any]:
        """Return the features at one random step of each of `count` episodes under random actions."""
        env, description, rng = self.env, self.description, np.random.default_rng(seed)
        steps = min(env.max_episode_steps, _SAMPLE_STEPS)
        env.action_space.seed(seed)
        actions = np.array([[env.action_space.sample() for _ in range(count)] for _ in range(steps)])
        # Reservoir sampling: step t replaces what is kept with probability 1 / t.
        picks = rng.random((steps, count)) * np.arange(1, steps + 1)[:, None] < 1

        def advance(loop: tuple[Any, Array, Array], now: tuple[Array, Array]) -> tuple[Any, None]:
            (states, live, kept), (action, pick) = loop, now
            kept = jnp.where((live & pick)[:, None], features(env, description, states), kept)
            states, _, done = jax.vmap(env.step)(states, action)
            return (states, live & ~done.astype(bool), kept), None

        def gather(seeds: Array, actions: Array, picks: Array) -> Any:
            first = start(env, seeds), jnp.ones(count, bool), jnp.zeros((count, description.layout.features))
            return jax.lax.scan(advance, first, (actions, picks))[0][2]

        arguments = rng.integers(2**32, size=count, dtype=np.uint32), actions, picks
        return np.asarray(Program(gather, self.devices[:1], *arguments)(*arguments))

    def close(self) -> None:
        self._programs.clear()
