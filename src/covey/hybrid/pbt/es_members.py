"""PBT's members as searches, each with a population of its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey import seeds
from covey.control.device.backend import DeviceBackend
from covey.control.device.compilation import Program
from covey.control.device.episodes import EpisodeSums
from covey.control.es import scoring
from covey.control.es.compiled_step import Generation
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Episodes
from covey.control.task import ControlTask
from covey.evolution import leaves
from covey.evolution.strategy import State, Strategy
from covey.hybrid.pbt.members import MembersStep, Settings, copier
from covey.rl.sharding import PopulationSharding
from covey.run.protocols import Arrays, Blocks


class EsMembers:
    def __init__(
        self,
        strategy: Strategy,
        settings: Settings,
        task: ControlTask,
        policy: Policy,
        lanes: PopulationSharding,
        seed: int,
    ) -> None:
        strategy = self._strategy = strategy.fitted(policy.weights.size, policy.network.matrices)
        self._seed, self._parts = seed, task.description.parts
        self._keys = lanes.keys(seed, seeds.Stream.NOISE)
        self._shift = strategy.shift_for(task.survival_bonus)
        self._count = lanes.members * strategy.population
        state = jax.jit(jax.vmap(strategy.init, (None, 0)))(policy.weights, self._keys)
        self._on_device: Program | None = None
        if task.device:
            self._on_device = self._compiled(task.device, policy, state, settings, lanes)
            self._place = self._on_device.sharding
        else:
            one, observe = jax.tree.map(lambda x: x[0], (state, settings)), policy.architecture.normalize
            self._members = lanes.program(self._population, *one)
            self._tell = lanes.program(self._told, *one, np.zeros(strategy.population, np.float32))
            self._play = task.contest(policy, self._count, strategy.episodes, observe)
            self._place = self._tell.sharding
        self.first = jax.device_put(state, self._place)
        self._copy = copier(self.first, self._place)

    def _compiled(
        self,
        backend: DeviceBackend,
        policy: Policy,
        state: State,
        settings: Settings,
        lanes: PopulationSharding,
    ) -> Program:
        """Every device takes a share of each search's population."""
        generation = Generation(self._strategy, policy, backend, self._shift)

        def everyone(state: State, settings: Settings, standardizer: Any, starts: Array) -> Any:
            def one(own: tuple[State, Any]) -> Any:
                return generation.run_generation(own[0], standardizer, starts, own[1])[:3]

            return lanes.mapped(one, (state, settings))

        starts, devices = np.zeros(self._strategy.episodes, np.uint32), backend.devices
        return Program(
            everyone, devices[: self._strategy.population], state, settings, policy.standardizer, starts
        )

    def _population(self, state: State, settings: Settings) -> Array:
        member = self._strategy.model_copy(update=settings).member
        return jax.vmap(member, (None, 0))(state, jnp.arange(self._strategy.population, dtype=jnp.uint32))

    def _told(self, state: State, settings: Settings, fitness: Array) -> State:
        return self._strategy.model_copy(update=settings).tell(state, fitness)

    def step(self, stage: State, settings: Settings, policy: Policy, weights: Any, step: int) -> MembersStep:
        starts = seeds.training_seeds(self._seed, step, self._strategy.episodes)
        state, episodes, fitness = self._generation(stage, settings, policy, starts)
        weights, resting = np.asarray(state.mean), scoring.at_rest(self._strategy, step, settings)
        return MembersStep(
            state=state,
            weights=weights,
            finite=np.isfinite(weights).all(axis=1),
            samples=int(episodes.length.sum()),
            moments=policy.moments if resting else scoring.observed(policy, episodes),
            metrics=scoring.report(episodes, fitness.ravel(), self._parts, step),
            member_metrics={},
        )

    def _generation(
        self, state: State, settings: Settings, policy: Policy, starts: NDArray[np.int64]
    ) -> tuple[State, Episodes, NDArray[Any]]:
        if self._on_device:
            state, tally, fitness = self._on_device(
                state, settings, policy.standardizer, starts.astype(np.uint32)
            )
            joined: EpisodeSums = jax.tree.map(lambda x: np.concatenate(np.asarray(x)), tally)
            return state, joined.episodes(), np.asarray(fitness)
        episodes = self._play(policy, np.concatenate(np.asarray(self._members(state, settings))), starts)
        fitness = scoring.fitness(episodes, self._count, self._shift).reshape(len(self._keys), -1)
        # Only their order counts, and as ranks they lose nothing to float32.
        ranks = np.unique(fitness, return_inverse=True)[1].reshape(fitness.shape)
        told = np.where(np.isnan(fitness), np.nan, ranks).astype(np.float32)
        return self._tell(state, settings, told), episodes, fitness

    def copied(self, stage: State, parents: NDArray[np.int64]) -> State:
        """A copy keeps its own noise, or it would follow its parent step for step."""
        copies: State = self._copy(stage, parents)
        return copies._replace(key=stage.key)

    def commit(self, advance: MembersStep) -> None:
        """Searches have no buffer."""

    def arrays(self, stage: State) -> Arrays:
        return leaves.named(stage, "search")

    def blocks(self) -> Blocks:
        return {}

    def restored(self, arrays: Arrays) -> Any:
        return jax.device_put(leaves.rebuilt(self.first, arrays, "search"), self._place)
