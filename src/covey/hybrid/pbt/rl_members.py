"""PBT's members as RL learners, whose rounds are one call."""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from covey.control.policy.policy import Policy
from covey.control.task import ControlTask
from covey.errors import RunError
from covey.evolution import leaves
from covey.hybrid.pbt.members import Advance, Settings, copier
from covey.rl import drivers, iteration
from covey.rl.episode_stats import EpisodeStats
from covey.rl.iteration import StepContext
from covey.rl.learner import Learner, flattened
from covey.rl.networks import Actor
from covey.rl.sharding import PopulationSharding
from covey.rl.trainer import MOST_BARREN, observed
from covey.rl.units import Units
from covey.run.protocols import Arrays, Blocks
from covey.seeds import Stream


class RlMemberStates(NamedTuple):
    state: Any
    # Episodes in progress stay where they are, under whichever policy comes to play them.
    underway: Any
    ledger: EpisodeStats
    units: Units
    barren: int = 0  # steps in a row without one sound sample


class RlMembers:
    def __init__(
        self,
        learner: Learner,
        settings: Settings,
        task: ControlTask,
        policy: Policy,
        lanes: PopulationSharding,
        seed: int,
    ) -> None:
        self._learner, self._parts = learner.fitted(Actor(policy)), task.description.parts
        self._stacked = jax.tree.map(lambda x: np.full(lanes.members, x, np.float32), self._learner)
        self._keys, keys = lanes.keys(seed, Stream.NOISE), lanes.keys(seed, Stream.WEIGHTS)
        one = self._learner, policy.weights, keys[0]
        begin, like = lanes.program(iteration.first_state, *one), jax.eval_shape(iteration.first_state, *one)
        occasion = StepContext.of(0, self._keys[0], policy)
        self._driver, self._archive = drivers.prepare(task, lanes, seed, self._learner, like, occasion)
        state = begin(
            self._stacked.model_copy(update=settings), np.tile(policy.weights, (len(keys), 1)), keys
        )
        self._stacked, self._keys = jax.device_put((self._stacked, self._keys), self._driver.place)
        self._copy = copier(state, self._driver.place)
        envs = len(keys) * learner.envs
        ledger, units = EpisodeStats.blank(envs, len(self._parts)), Units.first(envs, policy)
        self.first = RlMemberStates(state, self._driver.first, ledger, units)

    def advanced(
        self, stage: RlMemberStates, settings: Settings, policy: Policy, weights: Any, step: int
    ) -> Advance:
        learners, occasion = (
            self._stacked.model_copy(update=settings),
            StepContext.of(step, self._keys, policy),
        )
        replay = self._archive.replay if self._archive else None
        done, units = self._driver.run(
            learners, stage.state, replay, stage.underway, occasion, policy, stage.units, weights
        )
        reward, over, parts = (
            np.concatenate(np.asarray(x), axis=1) for x in (done.reward, done.over, done.parts)
        )
        ledger, metrics = stage.ledger.entered(reward, over, parts, done.abandoned, self._parts)
        learnt = jax.tree.map(np.asarray, done.learnt._replace(state=None))
        idle, state, moved = np.isnan(done.reward).all(axis=(1, 2)), done.learnt.state, learnt.weights
        if (barren := (stage.barren + 1) * int(idle.all())) >= MOST_BARREN:
            raise RunError(
                f"For {barren} steps up to step {step + 1}, every action of every member failed, or met a "
                "reward or observation that is NaN or infinite. Check the environment."
            )
        if idle.any():  # with nothing to learn from, they stay as they were
            state, moved = jax.tree.map(
                lambda old, new: np.where(idle, old.T, new.T).T, (stage.state, weights), (state, moved)
            )
            state = jax.device_put(state, self._driver.place)
        seen, fresh = jax.tree.map(lambda x: x[learnt.sound & ~idle], (learnt.moments, learnt.fresh))
        return Advance(
            stage=RlMemberStates(state, done.underway, ledger, units, barren),
            weights=moved,
            sound=learnt.sound | idle,
            samples=reward.size,
            moments=observed(policy.moments, self._learner, step, seen, learnt.metrics["lr"], units),
            metrics=metrics | units.row(),
            own=learnt.metrics if step >= iteration.first_update(self._learner) else {},
            fresh=fresh,
        )

    def copied(self, stage: RlMemberStates, parents: NDArray[np.int64]) -> RlMemberStates:
        return stage._replace(state=self._copy(stage.state, parents))

    def keep(self, advance: Advance) -> None:
        if self._archive:
            self._archive.extend(flattened(advance.fresh))

    def arrays(self, stage: RlMemberStates) -> Arrays:
        own = leaves.named(stage.state, "learner") | leaves.named(stage.ledger, "ledger")
        own |= stage.units.arrays() | {"barren": np.array(stage.barren)}
        return own | self._driver.arrays(stage.underway) | (self._archive.arrays() if self._archive else {})

    def blocks(self) -> Blocks:
        return self._archive.blocks() if self._archive else {}

    def restored(self, arrays: Arrays) -> RlMemberStates:
        if self._archive:
            self._archive.restore(arrays)
        state = jax.device_put(leaves.rebuilt(self.first.state, arrays, "learner"), self._driver.place)
        return RlMemberStates(
            state,
            self._driver.restored(arrays),
            leaves.rebuilt(self.first.ledger, arrays, "ledger"),
            self.first.units.restored(arrays),
            int(arrays["barren"]),
        )
