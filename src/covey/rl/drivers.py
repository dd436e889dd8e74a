"""Running a learner's rounds: with segments from the workers, or as one call on a device environment."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey.control import collector
from covey.control.device import segments
from covey.control.device.hardware import Program
from covey.control.device.player import DevicePlayer
from covey.control.exploration import Noise
from covey.control.policy import Policy
from covey.control.pool import Pool
from covey.control.segments import Transitions
from covey.evolution import leaves
from covey.rl import rounds
from covey.rl.learner import Learner
from covey.rl.replay import Replay
from covey.rl.rounds import Learnt, Occasion
from covey.run.protocols import Arrays

ADVICE = "Use a smaller method.envs, method.rollout, method.batch or model.hidden."


class Round(NamedTuple):
    learnt: Learnt
    underway: Any
    # [steps, environments], for the ledger
    reward: Any
    over: Any
    parts: Any
    abandoned: NDArray[np.bool_] | None = None


class Driver(Protocol):
    """It holds no episodes: they go in and come out, so a round that raises has changed nothing."""

    place: Any  # where its program's arguments belong
    first: Any  # the episodes in progress at the start of a run

    def run(
        self,
        learner: Learner,
        state: Any,
        replay: Replay | None,
        underway: Any,
        occasion: Occasion,
        policy: Policy,
    ) -> Round: ...

    def arrays(self, underway: Any) -> Arrays: ...

    def restored(self, arrays: Arrays) -> Any: ...


def blank_segment(learner: Learner, state: Any, occasion: Occasion) -> Transitions:
    """The shapes and types of a segment."""
    space, outputs = learner.actor.policy.architecture.observations, learner.actor.head.outputs

    def like(*shape: int, dtype: Any = np.float32) -> Any:
        return jax.ShapeDtypeStruct((learner.rollout, learner.envs, *shape), dtype)

    def actions(state: Any, occasion: Occasion, features: Array, noise: Noise) -> Array:
        return jax.vmap(rounds.acting(learner, state, occasion))(features, noise)[0]

    seen, flag = like(space.features, dtype=space.dtype), like(dtype=bool)
    action = jax.eval_shape(actions, state, occasion, seen, Noise(like(outputs), like(outputs + 1)))
    return Transitions(seen, action, like(), flag, flag, seen)


class OnHost:
    def __init__(
        self,
        pool: Pool,
        device: Any,
        seed: int,
        learner: Learner,
        state: Any,
        replay: Any,
        occasion: Occasion,
    ) -> None:
        self._collector = collector.Collector(pool, learner.envs, learner.rollout, seed)
        self._like = blank_segment(learner, state, occasion)
        self._learn = Program(
            rounds.learn, [device], learner, state, replay, self._like, occasion, advice=ADVICE
        )
        self._explore = Program(rounds.exploration, [device], learner, state, occasion.step)
        self.place, self.first = self._learn.sharding, self._collector.first()

    def run(
        self,
        learner: Learner,
        state: Any,
        replay: Replay | None,
        underway: Any,
        occasion: Occasion,
        policy: Policy,
    ) -> Round:
        exploration = jax.tree.map(np.asarray, self._explore(learner, state, occasion.step))
        underway, (segment, parts), lost = self._collector.collect(
            underway, policy, exploration, int(occasion.step)
        )
        narrowed = Transitions(
            *(x.astype(like.dtype, copy=False) for x, like in zip(segment, self._like, strict=True))
        )
        learnt = self._learn(learner, state, replay, narrowed, occasion)
        return Round(learnt, underway, segment.reward, segment.terminated | segment.truncated, parts, lost)

    def arrays(self, underway: collector.Underway) -> Arrays:
        return underway.arrays()

    def restored(self, arrays: Arrays) -> collector.Underway:
        return collector.Underway.of(arrays)


class OnDevice:
    def __init__(
        self, player: DevicePlayer, key: Any, learner: Learner, state: Any, replay: Any, occasion: Occasion
    ) -> None:
        def start(key: Array) -> segments.Underway:
            return segments.first(
                player.env, learner.envs, jax.random.wrap_key_data(key, impl="threefry2x32")
            )

        devices, whole = player.devices[:1], partial(_whole_round, player)
        self.first = Program(start, devices, key, advice=ADVICE)(key)
        self._round = Program(whole, devices, learner, state, replay, self.first, occasion, advice=ADVICE)
        self.place = self._round.sharding

    def run(
        self,
        learner: Learner,
        state: Any,
        replay: Replay | None,
        underway: Any,
        occasion: Occasion,
        policy: Policy,
    ) -> Round:
        done: Round = self._round(learner, state, replay, underway, occasion)
        return done

    def arrays(self, underway: segments.Underway) -> Arrays:
        return leaves.named(jax.tree.leaves(underway), "episodes")

    def restored(self, arrays: Arrays) -> Any:
        flat, structure = jax.tree.flatten(self.first)
        return jax.device_put(
            jax.tree.unflatten(structure, leaves.rebuilt(flat, arrays, "episodes")), self.place
        )


def _whole_round(
    player: DevicePlayer,
    learner: Learner,
    state: Any,
    replay: Replay | None,
    underway: Any,
    occasion: Occasion,
) -> Round:
    underway, (segment, parts) = rounds.collect(
        player.env, player.description, learner, state, underway, occasion
    )
    learnt = rounds.learn(learner, state, replay, segment, occasion)
    return Round(learnt, underway, segment.reward, segment.terminated | segment.truncated, parts)
