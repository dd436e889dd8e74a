"""A whole generation as one compiled call: noise, policies, episodes and the update."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey.control.device import rollout
from covey.control.device.hardware import Program
from covey.control.device.player import DevicePlayer
from covey.control.episodes import Episodes
from covey.control.networks.conv import Conv
from covey.control.networks.mlp import Mlp
from covey.control.policy import Policy
from covey.evolution import lowrank
from covey.evolution.openes import OpenEs
from covey.evolution.search import Placed, first_state
from covey.evolution.strategy import State, Strategy


class CompiledSearch(Placed):
    """A search whose state stays on the devices. Only the episodes' sums and the mean come back."""

    def __init__(
        self, strategy: Strategy, policy: Policy, seed: int, player: DevicePlayer, shift: float
    ) -> None:
        state = first_state(strategy, policy.weights, seed)
        generation = partial(_generation, strategy, policy, player, shift)
        starts = np.zeros(strategy.episodes, np.uint32)
        devices = player.devices[: strategy.population]
        self._program = Program(generation, devices, state, policy.standardizer, starts)
        super().__init__(state, self._program.sharding)

    def stepped(
        self, policy: Policy, starts: NDArray[np.int64]
    ) -> tuple[Self, Episodes, NDArray[Any], float]:
        """The search after a generation, with that generation's episodes, fitness and sigma."""
        state, tally, fitness, sigma = self._program(
            self._state, policy.standardizer, starts.astype(np.uint32)
        )
        return self._with(state), tally.episodes(), np.asarray(fitness), float(sigma)


def _generation(
    strategy: Strategy,
    policy: Policy,
    player: DevicePlayer,
    shift: float,
    state: State,
    standardizer: Any,
    seeds: Array,
) -> tuple[State, rollout.Tally, Array, Array]:
    starts, episodes = rollout.start(player.env, seeds), len(seeds)
    make, forward, numbers = _members(strategy, policy, state)
    plain = isinstance(forward, Mlp)  # it needs no axes of length 1, which XLA's CPU kernels pay dearly for

    def some(ids: Array) -> rollout.Tally:
        members = jax.vmap(make)(ids.astype(jnp.uint32))

        def act(features: Array) -> Any:
            x = policy.standardized(features, standardizer)
            x = x if plain and episodes == 1 else x.reshape(len(ids), episodes, -1)
            return policy.head(jax.vmap(forward)(members, x).reshape(len(features), -1))

        states = jax.tree.map(lambda x: x[np.tile(np.arange(episodes), len(ids))], starts)
        observe = policy.architecture.normalize
        return rollout.play(player.env, player.description, states, act, observe, shift)

    tally = rollout.in_chunks(some, strategy.population, player.chunk(episodes, numbers))
    fitness = tally.shifted.reshape(strategy.population, episodes).mean(axis=1)
    return strategy.tell(state, fitness), tally, fitness, strategy.spread(state)


def _members(
    strategy: Strategy, policy: Policy, state: State
) -> tuple[Callable[[Array], Any], Callable[[Any, Array], Any], int]:
    """How to make a member from its id, how to run it on features, and how many numbers it holds."""
    network = policy.network
    if isinstance(strategy, OpenEs) and strategy.rank:
        assert isinstance(network, Mlp)  # `fitted` has refused any other
        forward = partial(network.perturbed, network.layers(state.mean))
        return partial(strategy.factors, state), forward, lowrank.numbers(network.matrices, strategy.rank)
    if isinstance(network, Mlp):
        return lambda member: network.layers(strategy.member(state, member)), network, network.size
    reference = policy.architecture.reference * network.workspace if isinstance(network, Conv) else 0
    return (
        lambda member: network.layers(strategy.member(state, member)[None]),
        network,
        network.size + reference,
    )
