"""Episodes of members that are given as weights: for their rewards alone, or with every step kept."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey.control.device import episodes, segments
from covey.control.device.compilation import Program
from covey.control.envs.batched import EnvInfo
from covey.control.envs.jax_env import JaxEnv
from covey.control.host.recording import as_column
from covey.control.policy.distributions import ActionNoise, Exploration
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Episodes, Segment, Transitions

_STRETCH = 250  # steps between two looks at whether all have ended


class PopulationSpec(NamedTuple):
    """What a contest is compiled for. Only the weights, the normaliser and the seeds change afterwards."""

    env: JaxEnv
    description: EnvInfo
    policy: Policy
    members: int
    episodes: int  # of each
    observe: bool

    def blank(self) -> tuple[Any, Any, Any]:
        """Weights, a standardizer and seeds, to compile for."""
        weights = jax.ShapeDtypeStruct((self.members, self.policy.weights.size), np.float32)
        return weights, self.policy.standardizer, np.zeros(self.episodes, np.uint32)

    def start(self, seeds: Array, members: int) -> Any:
        return episodes.start(self.env, jnp.tile(seeds, members))

    def forward(self, weights: Array, standardizer: Any) -> Any:
        """`with_features` for these members' episodes."""
        network = self.policy.network
        layers = jax.vmap(network.layers)(weights[:, None])

        def outputs(features: Array) -> Any:
            x = self.policy.standardized(features, standardizer).reshape(len(weights), self.episodes, -1)
            return [y.reshape(len(features), -1) for y in jax.vmap(network.with_features)(layers, x)]

        return outputs


class Scoring:
    def __init__(self, entrants: PopulationSpec, devices: list[Any], chunk: int) -> None:
        env, description, policy, members, _, observe = entrants

        def everyone(weights: Array, standardizer: Any, seeds: Array) -> episodes.EpisodeSums:
            def some(ids: Array) -> episodes.EpisodeSums:
                forward = entrants.forward(weights[ids], standardizer)
                states = entrants.start(seeds, len(ids))
                return episodes.play(env, description, states, lambda x: policy.head(forward(x)[0]), observe)

            return episodes.in_chunks(some, members, chunk)

        self._program = Program(everyone, devices[:members], *entrants.blank())

    def __call__(
        self, policy: Policy, weights: Any, starts: NDArray[np.int64], record: Exploration | None = None
    ) -> Episodes:
        tally: episodes.EpisodeSums = self._program(weights, policy.standardizer, starts.astype(np.uint32))
        return tally.episodes()


class Recording:
    """It plays segments until each episode has ended, so its memory does not follow the time limit."""

    def __init__(self, entrants: PopulationSpec, device: Any, record: Exploration) -> None:
        env, description, policy, members, episodes, self._observe = entrants

        def begin(seeds: Array) -> segments.DeviceRolloutState:
            return segments.DeviceRolloutState(
                entrants.start(seeds, members), jnp.zeros(members * episodes, jnp.int32)
            )

        def go_on(
            weights: Array, standardizer: Any, seeds: Array, underway: Any, record: Any, time: Array
        ) -> Any:
            def act(features: Array, noise: ActionNoise) -> tuple[Array, Array]:
                action, choice = record.draw(policy.head, *forward(features), noise)
                return action, policy.head.emit(choice)

            forward, steps = entrants.forward(weights, standardizer), min(env.max_episode_steps, _STRETCH)
            # Past the numbers that a reset's own splits of this key may use.
            key = jax.random.fold_in(jax.random.key(seeds[0], impl="threefry2x32"), ~time)
            return segments.collect(env, description, underway, act, policy.head.outputs, steps, key)

        blank = entrants.blank()
        self._begin = Program(begin, [device], blank[2])
        self._go_on = Program(go_on, [device], *blank, self._begin(blank[2]), record, np.uint32(0))

    def __call__(
        self, policy: Policy, weights: Any, starts: NDArray[np.int64], record: Exploration | None = None
    ) -> Episodes:
        given = weights, policy.standardizer, starts.astype(np.uint32)
        underway, ended = self._begin(given[2]), np.False_
        played: list[Segment] = []
        while not ended.all():
            underway, segment = self._go_on(*given, underway, record, np.uint32(len(played)))
            played.append(jax.tree.map(np.asarray, segment))
            ended = ended | _over(played[-1].transitions).any(axis=0)
        steps, parts = jax.tree.map(lambda *x: np.concatenate(x), *played)
        lengths = _over(steps).argmax(axis=0) + 1
        live = np.arange(len(parts))[:, None, None] < lengths[:, None]

        def total(x: NDArray[Any]) -> NDArray[np.float64]:
            return np.asarray(np.where(live, x, 0).sum(axis=0, dtype=np.float64))

        seen = steps.observation[..., : None if self._observe else 0].astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):  # in the episodes that failed
            sums = seen[0], total(seen - seen[0]), total((seen - seen[0]) ** 2)
            episodes = Episodes.from_sums(total(steps.reward[..., None])[:, 0], lengths, total(parts), *sums)
        episodes.steps = as_column([Transitions(*(x[:n, i] for x in steps)) for i, n in enumerate(lengths)])
        return episodes


def _over(steps: Transitions) -> Any:
    return steps.terminated | steps.truncated
