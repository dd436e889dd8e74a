"""PBT's members as RL learners, which all take their step in one call."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from covey.control.policy.policy import Policy
from covey.control.task import ControlTask
from covey.hybrid.pbt.members import MembersStep, Settings, copier
from covey.rl import iteration
from covey.rl.learner import Learner, flattened
from covey.rl.networks import Actor
from covey.rl.runner import LearnerRunner, TrainingState
from covey.rl.sharding import PopulationSharding
from covey.run.protocols import Arrays, Blocks
from covey.seeds import Stream


class RlMembers:
    def __init__(
        self,
        learner: Learner,
        settings: Settings,
        task: ControlTask,
        policy: Policy,
        sharding: PopulationSharding,
        seed: int,
    ) -> None:
        learner, keys = learner.fitted(Actor(policy)), sharding.keys(seed, Stream.WEIGHTS)
        one = learner, policy.weights, keys[0]
        init, like = (
            sharding.program(iteration.first_state, *one),
            jax.eval_shape(iteration.first_state, *one),
        )
        self._runner = LearnerRunner(task, sharding, seed, learner, like, policy)
        stacked = jax.tree.map(lambda x: np.full(sharding.members, x, np.float32), learner)
        state = init(stacked.model_copy(update=settings), np.tile(policy.weights, (len(keys), 1)), keys)
        self._stacked = jax.device_put(stacked, self._runner.placement)
        self._copy = copier(state, self._runner.placement)
        self.first = self._runner.initial_state(state, policy)

    def step(
        self, state: TrainingState, settings: Settings, policy: Policy, weights: Any, step: int
    ) -> MembersStep:
        runner, learners = self._runner, self._stacked.model_copy(update=settings)
        after, update, empty, samples, metrics = runner.step(learners, state, policy, step, weights)
        updated, update = update.state, jax.tree.map(np.asarray, update._replace(state=None))
        moved = update.weights
        if empty.any():  # members with nothing to learn from stay as they were
            updated, moved = jax.tree.map(
                lambda old, new: np.where(empty, old.T, new.T).T, (state.learner, weights), (updated, moved)
            )
            updated = jax.device_put(updated, runner.placement)
        seen, fresh = jax.tree.map(lambda x: x[update.finite & ~empty], (update.moments, update.fresh))
        return MembersStep(
            state=after._replace(learner=updated),
            weights=moved,
            finite=update.finite | empty,
            samples=samples,
            moments=runner.observed(policy.moments, step, update._replace(moments=seen), after.units),
            metrics=metrics | after.units.row(),
            member_metrics=update.metrics if runner.has_updated(step) else {},
            fresh=fresh,
        )

    def copied(self, state: TrainingState, parents: NDArray[np.int64]) -> TrainingState:
        """Episodes in progress are not copied: they continue under the member's new policy."""
        return state._replace(learner=self._copy(state.learner, parents))

    def commit(self, step: MembersStep) -> None:
        if self._runner.store:
            self._runner.store.extend(flattened(step.fresh))

    def arrays(self, state: TrainingState) -> Arrays:
        return self._runner.arrays(state)

    def blocks(self) -> Blocks:
        return self._runner.blocks()

    def restored(self, arrays: Arrays) -> TrainingState:
        return self._runner.restore(self.first, arrays)
