"""A whole generation as one compiled call: noise, policies, episodes and the update."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey.control.device import episodes
from covey.control.device.backend import SHARED_BATCH, DeviceBackend
from covey.control.device.compilation import AXIS, Program, one_kernel
from covey.control.device.episodes import EpisodeSums
from covey.control.policy.conv import Conv
from covey.control.policy.mlp import Mlp
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Episodes
from covey.evolution import lowrank
from covey.evolution.openes import OpenEs
from covey.evolution.search import Placed, first_state
from covey.evolution.strategy import Mirrored, State, Strategy, shared_over
from covey.fitness import refined

_SMALL_STATE, _TINY_POLICY = 256, 256  # numbers
_WIDE_BATCH = 1024


class CompiledSearch(Placed):
    """A search whose state stays on the devices. Only the episodes' sums and the mean come back."""

    def __init__(
        self, strategy: Strategy, policy: Policy, seed: int, player: DeviceBackend, shift: float
    ) -> None:
        state = first_state(strategy, policy.weights, seed)
        generation = Generation(strategy, policy, player, shift)
        starts = np.zeros(strategy.episodes, np.uint32)
        devices = player.devices[: strategy.population]
        self._program = Program(generation.run_generation, devices, state, policy.standardizer, starts)
        super().__init__(state, self._program.sharding)

    def stepped(
        self, policy: Policy, starts: NDArray[np.int64]
    ) -> tuple[Self, Episodes, NDArray[Any], float]:
        """The search after a generation, with that generation's episodes, fitness and sigma."""
        state, tally, fitness, sigma = self._program(
            self._state, policy.standardizer, starts.astype(np.uint32)
        )
        return self._with(state), tally.episodes(), np.asarray(fitness), float(sigma)


class Generation:
    def __init__(self, strategy: Strategy, policy: Policy, player: DeviceBackend, shift: float) -> None:
        self._strategy, self._policy, self._player, self._shift = strategy, policy, player, shift
        network = self._network = policy.network
        rank = strategy.rank if isinstance(strategy, OpenEs) else 0
        self._lowrank, self._dense = bool(rank), isinstance(network, Mlp) and not rank
        # Members are made in groups that share their noise.
        self._group = 2 if type(strategy).member is Mirrored.member and not rank else 1
        self._numbers = network.size  # that a member holds
        if rank and isinstance(network, Mlp):
            self._numbers = lowrank.numbers(network.matrices, rank)
        elif isinstance(network, Conv):
            self._numbers += policy.architecture.reference * network.workspace
        self._starts = jax.eval_shape(
            partial(episodes.start, player.env), np.zeros(strategy.episodes, np.uint32)
        )
        self._chunk = player.chunk(strategy.episodes, self._numbers, SHARED_BATCH if rank else 0)
        # A tiny policy keeps a core busy only in a large batch, which costs nothing if no episode ends early.
        wide = player.description.fixed_length and self._numbers <= _TINY_POLICY
        if wide and self._small_on_cpu():
            self._chunk = player.chunk(strategy.episodes, self._numbers, _WIDE_BATCH)
        self._in_turn = self._dense and not wide and self._small_on_cpu() and self._fits_one_kernel()

    def run_generation(
        self, state: State, standardizer: Any, seeds: Array, settings: dict[str, Array] | None = None
    ) -> tuple[State, EpisodeSums, Array, Array]:
        """`settings` take the place of the strategy's own."""
        strategy, starts = self._strategy.model_copy(update=settings), episodes.start(self._player.env, seeds)
        forward: Any = self._network
        if self._lowrank:
            forward = partial(forward.perturbed, forward.layers(state.mean))

        def some(groups: Array) -> EpisodeSums:
            members = self._members(strategy, state, groups.astype(jnp.uint32))
            if not self._in_turn:
                return self._together(forward, members, starts, standardizer)
            each = jax.lax.map(lambda layers: self._alone(layers, starts, standardizer), members)
            return EpisodeSums(*(x.reshape(len(x) * len(seeds), *x.shape[2:]) for x in each))

        chunk = max(1, self._chunk // self._group)
        tally = episodes.in_chunks(some, strategy.population // self._group, chunk)
        sums, residuals = (x.reshape(strategy.population, -1) for x in (tally.shifted, tally.residual))
        fitness = refined(sums.mean(axis=1), sums, residuals, tally.length.max())
        # Only here do all the devices work on the same sums.
        return shared_over(strategy, AXIS).tell(state, fitness), tally, fitness, strategy.spread(state)

    def _members(self, strategy: Any, state: State, groups: Array) -> Any:
        make = strategy.factors if self._lowrank else strategy.pair if self._group == 2 else strategy.member
        made = jax.vmap(make, (None, 0))(state, groups)
        if self._lowrank:
            return made
        weights = made.reshape(-1, self._network.size)
        return jax.vmap(self._network.layers)(weights if self._dense else weights[:, None])

    def _together(
        self, forward: Callable[[Any, Array], Array], members: Any, starts: Any, standardizer: Any
    ) -> EpisodeSums:
        count, episodes = len(jax.tree.leaves(members)[0]), self._strategy.episodes
        # An MLP needs no axis of length 1, which XLA's CPU kernels pay dearly for.
        rows = (count,) if self._dense and episodes == 1 else (count, episodes)
        states = jax.tree.map(lambda x: x[np.tile(np.arange(episodes), count)], starts)
        return self._play(
            lambda x: jax.vmap(forward)(members, x.reshape(*rows, -1)).reshape(len(x), -1),
            states,
            standardizer,
        )

    def _alone(self, layers: Any, starts: Any, standardizer: Any) -> EpisodeSums:
        return self._play(partial(self._network, layers), starts, standardizer)

    def _play(self, outputs: Callable[[Array], Array], states: Any, standardizer: Any) -> EpisodeSums:
        policy, player = self._policy, self._player

        def act(features: Array) -> Any:
            return policy.head(outputs(policy.standardized(features, standardizer)))

        return episodes.play(
            player.env, player.description, states, act, policy.architecture.normalize, self._shift
        )

    def _fits_one_kernel(self) -> bool:
        """If a member's whole episode does, members are best played in turn: each one's weights stay in the
        nearest cache, and none waits for a longer episode than its own.
        """
        layers = jax.eval_shape(self._network.layers, self._policy.weights)
        return one_kernel(
            self._alone, self._player.devices[0], layers, self._starts, self._policy.standardizer
        )

    def _small_on_cpu(self) -> bool:
        state = sum(x.size for x in jax.tree.leaves(self._starts))
        return self._player.devices[0].platform == "cpu" and state <= _SMALL_STATE
