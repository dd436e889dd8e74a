"""Running a learner's rounds: with segments from the workers, or as one call on a device environment."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey.control.device import segments
from covey.control.device.backend import DeviceBackend
from covey.control.host import collector
from covey.control.host.pool import WorkerPool
from covey.control.policy.distributions import ActionNoise
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Transitions
from covey.control.task import ControlTask
from covey.evolution import leaves
from covey.rl import iteration
from covey.rl.iteration import StepContext, UpdateResult
from covey.rl.learner import Learner
from covey.rl.learners.off_policy import ReplayLearner
from covey.rl.replay import Replay
from covey.rl.replay_store import ReplayStore, check_memory
from covey.rl.sharding import PopulationSharding
from covey.rl.units import Units
from covey.run.protocols import Arrays
from covey.seeds import Stream


class Round(NamedTuple):
    learnt: UpdateResult
    underway: Any
    # [steps, environments], for the ledger
    reward: Any
    terminated: Any
    over: Any
    parts: Any
    abandoned: NDArray[np.bool_] | None = None


class Driver(Protocol):
    """It holds no episodes: they go in and come out, so a round that raises has changed nothing.

    For a population, all but the buffer and the policy have a first axis of members, and so do the results.
    `members` is then their flat weights, for the workers to act with.

    A segment is learnt from in the units that take it into account, and `run` returns those.
    """

    place: Any  # where a learner and its state belong
    shared: Any  # where the buffer does
    first: Any  # the episodes in progress at the start of a run

    def run(
        self,
        learner: Learner,
        state: Any,
        replay: Replay | None,
        underway: Any,
        occasion: StepContext,
        policy: Policy,
        units: Units,
        members: Any = None,
    ) -> tuple[Round, Units]: ...

    def arrays(self, underway: Any) -> Arrays: ...

    def restored(self, arrays: Arrays) -> Any: ...


def blank_segment(learner: Learner, state: Any, occasion: StepContext) -> Transitions:
    """The shapes and types of a segment."""
    space, outputs = learner.actor.policy.architecture.observations, learner.actor.head.outputs

    def like(*shape: int, dtype: Any = np.float32) -> Any:
        return jax.ShapeDtypeStruct((learner.rollout, learner.envs, *shape), dtype)

    def actions(state: Any, occasion: StepContext, features: Array, noise: ActionNoise) -> Array:
        return jax.vmap(partial(iteration.sample_actions, learner, state, occasion))(features, noise)

    seen, flag = like(space.features, dtype=space.dtype), like(dtype=bool)
    action = jax.eval_shape(actions, state, occasion, seen, ActionNoise(like(outputs), like(outputs + 1)))
    return Transitions(seen, action, like(), flag, flag, seen)


def blank_samples(learner: Learner, state: Any, occasion: StepContext, count: int) -> Transitions:
    segment = blank_segment(learner, state, occasion)
    return Transitions(*(jax.ShapeDtypeStruct((count, *x.shape[2:]), x.dtype) for x in segment))


def prepare(
    task: ControlTask,
    lanes: PopulationSharding,
    seed: int,
    learner: Learner,
    state: Any,
    occasion: StepContext,
) -> tuple[Driver, ReplayStore | None]:
    """Compiled now, so that a run's clock counts only training. The last three arguments are one member's."""
    fresh = blank_samples(learner, state, occasion, learner.samples_per_step * (lanes.members or 1))
    capacity = learner.buffer if isinstance(learner, ReplayLearner) else 0
    check_memory(fresh, capacity, lanes.memory)
    replay = jax.eval_shape(partial(Replay.empty, fresh, capacity)) if capacity else None
    given = lanes, seed, learner, state, replay, occasion
    driver: Driver = DeviceDriver(task.device, *given) if task.device else HostDriver(task.pool, *given)
    return driver, ReplayStore(fresh, capacity, driver.shared) if capacity else None


class HostDriver:
    def __init__(
        self,
        pool: WorkerPool,
        lanes: PopulationSharding,
        seed: int,
        learner: Learner,
        state: Any,
        replay: Any,
        occasion: StepContext,
    ) -> None:
        def explore(learner: Learner, state: Any, occasion: StepContext) -> Any:
            return iteration.exploration(learner, state, occasion.step)

        envs = learner.envs * (lanes.members or 1)
        self._collector = collector.Collector(pool, envs, learner.rollout, seed)
        self._like = blank_segment(learner, state, occasion)
        self._learn = lanes.program(iteration.learn, learner, state, replay, self._like, occasion)
        self._explore = lanes.program(explore, learner, state, occasion)
        self.place, self.shared, self.first = self._learn.sharding, self._learn.whole, self._collector.first()

    def run(
        self,
        learner: Learner,
        state: Any,
        replay: Replay | None,
        underway: Any,
        occasion: StepContext,
        policy: Policy,
        units: Units,
        members: Any = None,
    ) -> tuple[Round, Units]:
        exploration = jax.tree.map(np.asarray, self._explore(learner, state, occasion))
        underway, collected, lost = self._collector.collect(
            underway, policy, exploration, int(occasion.step), members
        )
        segment, parts = collected
        after = units.restarted(lost).anchored(learner.ordinary_rewards, segment, policy)
        if after.conversion != units.conversion:
            state = learner.without_reward_statistics(state)
        pairs = zip(after.narrowed(segment), self._like, strict=True)
        kept, reward = Transitions(*(x.astype(like.dtype, copy=False) for x, like in pairs)), segment.reward
        if members is not None:
            kept, reward, parts = jax.tree.map(
                lambda x: np.stack(np.split(x, len(members), axis=1)), (kept, reward, parts)
            )
        learnt = self._learn(learner, state, replay, kept, occasion.under(after, policy))
        return Round(
            learnt, underway, reward, kept.terminated, kept.terminated | kept.truncated, parts, lost
        ), after

    def arrays(self, underway: collector.HostRolloutState) -> Arrays:
        return underway.arrays()

    def restored(self, arrays: Arrays) -> collector.HostRolloutState:
        return collector.HostRolloutState.of(arrays)


class DeviceDriver:
    def __init__(
        self,
        player: DeviceBackend,
        lanes: PopulationSharding,
        seed: int,
        learner: Learner,
        state: Any,
        replay: Any,
        occasion: StepContext,
    ) -> None:
        def start(key: Array) -> segments.DeviceRolloutState:
            return segments.first(player.env, learner.actor.policy, learner.envs, iteration.as_key(key))

        self.first = lanes.program(start, occasion.key)(lanes.keys(seed, Stream.EPISODES))
        underway, whole = jax.eval_shape(start, occasion.key), partial(_whole_round, player)
        self._round = lanes.program(whole, learner, state, replay, underway, occasion)
        self.place, self.shared = self._round.sharding, self._round.whole

    def run(
        self,
        learner: Learner,
        state: Any,
        replay: Replay | None,
        underway: Any,
        occasion: StepContext,
        policy: Policy,
        units: Units,
        members: Any = None,
    ) -> tuple[Round, Units]:
        done: Round = self._round(learner, state, replay, underway, occasion.under(units, policy))
        steps = [np.asarray(x) for x in (done.reward, done.terminated, done.over)]
        if members is not None:
            steps = [np.concatenate(x, axis=1) for x in steps]
        after = units.after(learner.ordinary_rewards, *steps)
        if after.conversion != units.conversion:  # which is rare, and the same segment is played again
            state = learner.without_reward_statistics(state)
            done = self._round(learner, state, replay, underway, occasion.under(after, policy))
        return done, after

    def arrays(self, underway: segments.DeviceRolloutState) -> Arrays:
        return leaves.named(jax.tree.leaves(underway), "episodes")

    def restored(self, arrays: Arrays) -> Any:
        flat, structure = jax.tree.flatten(self.first)
        return jax.device_put(
            jax.tree.unflatten(structure, leaves.rebuilt(flat, arrays, "episodes")), self.place
        )


def _whole_round(
    player: DeviceBackend,
    learner: Learner,
    state: Any,
    replay: Replay | None,
    underway: Any,
    occasion: StepContext,
) -> Round:
    underway, (segment, parts) = iteration.collect(
        player.env, player.description, learner, state, underway, occasion
    )
    learnt = iteration.learn(learner, state, replay, segment, occasion)
    over = segment.terminated | segment.truncated
    return Round(learnt, underway, segment.reward, segment.terminated, over, parts)
