"""A whole generation as one compiled call: noise, policies, episodes and the update."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey.control.device import episodes, population
from covey.control.device.backend import SHARED_BATCH, DeviceBackend
from covey.control.device.compilation import AXIS, Program, one_kernel
from covey.control.device.episodes import EpisodeSums
from covey.control.policy.conv import Conv
from covey.control.policy.mlp import Mlp
from covey.control.policy.network import Layers
from covey.control.policy.policy import Params, Policy, Standardizer
from covey.control.policy.recurrent import Recurrent
from covey.control.rollout.types import Episodes
from covey.evolution import leaves, lowrank
from covey.evolution.openes import OpenEs
from covey.evolution.search import Placed, first_state
from covey.evolution.strategy import Mirrored, State, Strategy, shared_over
from covey.fitness import refined

_SMALL_STATE, _TINY_POLICY = 256, 256  # in numbers of values
_WIDE_BATCH = 1024


class CompiledSearch(Placed):
    """A search whose state stays on the devices. Only the episodes' sums and the mean return to the host."""

    def __init__(
        self, strategy: Strategy, policy: Policy, seed: int, backend: DeviceBackend, shift: float
    ) -> None:
        with jax.default_device(backend.devices[0]):
            state = first_state(strategy, policy.weights, seed)
        generation = Generation(strategy, policy, backend, shift)
        starts = np.zeros(strategy.episodes, np.uint32)
        devices = backend.devices[: strategy.population]
        self._program = Program(generation.run_generation, devices, state, policy.standardizer, starts)
        super().__init__(state, self._program.sharding)

    def stepped(
        self, policy: Policy, starts: NDArray[np.int64]
    ) -> tuple[Self, Episodes, NDArray[Any], float]:
        """Run one generation. Return the next search, and the generation's episodes, fitness and sigma."""
        state, totals, fitness, sigma = self._program(
            self._state, policy.standardizer, starts.astype(np.uint32)
        )
        return self._with(state), totals.episodes(), np.asarray(fitness), float(sigma)


class CompiledParts:
    """Scores parts of a population, for a search that is updated on the host, as a Ray worker's is.

    Only the search's state goes to the device, which makes the members from it.
    """

    def __init__(self, strategy: Strategy, policy: Policy, backend: DeviceBackend) -> None:
        self._generation, self._devices = Generation(strategy, policy, backend, 0.0), backend.devices
        self._like = jax.eval_shape(lambda: first_state(strategy, policy.weights, 0))
        self._programs: dict[int, Program] = {}  # by their number of groups

    def play(self, search: Placed, policy: Policy, starts: NDArray[np.int64], members: range) -> Episodes:
        size = self._generation.group
        groups = range(members.start // size, -(-members.stop // size))
        state = leaves.rebuilt(self._like, search.arrays(), "search")
        arguments = state, policy.standardizer, starts.astype(np.uint32), np.uint32(groups.start)
        if (count := len(groups)) not in self._programs:
            play = partial(self._generation.play, count=count)
            self._programs[count] = Program(play, self._devices[:count], *arguments)
        first = members.start % size * len(starts)  # a part may begin or end in the middle of a group
        rows = slice(first, first + len(members) * len(starts))
        totals: EpisodeSums = jax.tree.map(lambda x: np.asarray(x)[rows], self._programs[count](*arguments))
        return totals.episodes()


class Generation:
    def __init__(self, strategy: Strategy, policy: Policy, backend: DeviceBackend, shift: float) -> None:
        self._strategy, self._policy, self._backend, self._shift = strategy, policy, backend, shift
        network = self._network = policy.network
        rank = strategy.rank if isinstance(strategy, OpenEs) else 0
        # Only an MLP can apply low-rank noise without making each member's weights.
        self._lowrank = bool(rank) and isinstance(network, Mlp)
        self._dense = isinstance(network, Mlp | Recurrent) and not rank
        # Members are made in groups that share their noise.
        self.group = 2 if type(strategy).member is Mirrored.member and not rank else 1
        self._member_size = network.size  # the number of values that one member holds
        if rank and isinstance(network, Mlp):
            self._member_size = lowrank.numbers(network.matrices, rank)
        elif isinstance(network, Conv):
            self._member_size += policy.architecture.reference * network.workspace
        self._starts = jax.eval_shape(
            partial(episodes.start, backend.env), np.zeros(strategy.episodes, np.uint32)
        )
        self._chunk = backend.chunk(
            strategy.episodes, self._member_size, SHARED_BATCH if self._lowrank else 0
        )
        # A tiny policy keeps a core busy only in a large batch, which costs nothing if no episode ends early.
        wide = backend.description.fixed_length and self._member_size <= _TINY_POLICY
        if wide and self._small_on_cpu():
            self._chunk = backend.chunk(strategy.episodes, self._member_size, _WIDE_BATCH)
        self._in_turn = self._dense and not wide and self._small_on_cpu() and self._fits_one_kernel()

    def run_generation(
        self, state: State, standardizer: Standardizer, seeds: Array, settings: dict[str, Array] | None = None
    ) -> tuple[State, EpisodeSums, Array, Array]:
        """Return the next state, the sums, the fitness and sigma. `settings` override the strategy's own."""
        strategy = self._strategy.model_copy(update=settings)
        totals = self.play(state, standardizer, seeds, 0, strategy.population // self.group, settings)
        sums, residuals = (x.reshape(strategy.population, -1) for x in (totals.shifted, totals.residual))
        fitness = refined(sums.mean(axis=1), sums, residuals, totals.length.max())
        # Only in `tell` do all the devices work on the same sums, so only there can they share the work.
        return shared_over(strategy, AXIS).tell(state, fitness), totals, fitness, strategy.spread(state)

    def play(
        self,
        state: State,
        standardizer: Standardizer,
        seeds: Array,
        first: Array | int,
        count: int,
        settings: dict[str, Array] | None = None,
    ) -> EpisodeSums:
        """Make `count` groups of members, from the group numbered `first`, and play their episodes."""
        strategy, policy = self._strategy.model_copy(update=settings), self._policy
        env, description = self._backend.env, self._backend.description
        starts, forward = episodes.start(env, seeds), self._forward(state)

        def make_members(groups: Array) -> tuple[Params, Any]:
            layers = self._layers(strategy, state, groups.astype(jnp.uint32) + first)
            params = Params(layers, standardizer, forward)
            if self._in_turn:
                return params, starts
            members, each = len(groups) * self.group, strategy.episodes
            # An MLP needs no axis of length 1, and such an axis makes XLA's CPU kernels much slower.
            rows = (members,) if self._dense and each == 1 else (members, each)
            states = jax.tree.map(lambda x: x[np.tile(np.arange(each), members)], starts)
            return population.per_member(params, rows), states

        chunk, observe = max(1, self._chunk // self.group), policy.architecture.normalize
        return population.evaluate(
            env, description, policy, make_members, count, chunk, observe, self._shift, self._in_turn
        )

    def _forward(self, state: State) -> Any:
        network = self._network
        if not (self._lowrank and isinstance(network, Mlp)):
            return network.step
        mean = network.layers(state.mean)
        return lambda factors, carry, x: (network.perturbed(mean, factors, x), x, carry)

    def _layers(self, strategy: Any, state: State, groups: Array) -> Any:
        """Return each member's layers or, with low-rank noise, the factors of its change to the mean."""
        make = strategy.factors if self._lowrank else strategy.pair if self.group == 2 else strategy.member
        made = jax.vmap(make, (None, 0))(state, groups)
        if self._lowrank:
            return made
        weights = made.reshape(-1, self._network.size)
        return jax.vmap(self._network.layers)(weights if self._dense else weights[:, None])

    def _fits_one_kernel(self) -> bool:
        """Return whether a member's whole episode compiles to one kernel.

        If so, members are best played one by one: each member's weights stay in the nearest cache, and no
        member waits for a longer episode than its own.
        """
        policy, env, description = self._policy, self._backend.env, self._backend.description

        def one_member(layers: Layers, starts: Any, standardizer: Standardizer) -> EpisodeSums:
            params, observe = Params(layers, standardizer, self._network.step), policy.architecture.normalize
            return episodes.play(env, description, policy, params, starts, observe, self._shift)

        layers = jax.eval_shape(self._network.layers, policy.weights)
        return one_kernel(one_member, self._backend.devices[0], layers, self._starts, policy.standardizer)

    def _small_on_cpu(self) -> bool:
        state = sum(x.size for x in jax.tree.leaves(self._starts))
        return self._backend.devices[0].platform == "cpu" and state <= _SMALL_STATE
