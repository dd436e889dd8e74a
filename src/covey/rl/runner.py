"""What training one learner and training a population of learners have in common."""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from covey.control.policy.normalizer import Moments
from covey.control.policy.policy import Policy
from covey.control.task import ControlTask
from covey.errors import RunError
from covey.evolution import leaves
from covey.rl import drivers, iteration
from covey.rl.episode_stats import EpisodeStats
from covey.rl.iteration import StepContext, UpdateResult
from covey.rl.learner import Learner
from covey.rl.sharding import PopulationSharding
from covey.rl.units import Units
from covey.run.protocols import TASK_CHANGED, Arrays, Blocks, Row
from covey.seeds import Stream

_MAX_EMPTY_STEPS = 5
_ON_WARP = "on_warp"


class TrainingState(NamedTuple):
    learner: Any  # the learner's own pytree
    rollout: Any  # the episodes in progress
    episode_stats: EpisodeStats
    units: Units
    empty_steps: int = 0  # how many steps in a row have had no valid sample


class RlStep(NamedTuple):
    state: TrainingState  # its `learner` is still the old one, because the caller may reject the update
    update: UpdateResult
    empty: NDArray[np.bool_]  # whether every action failed; a population has a value for each member
    samples: int
    metrics: Row  # of the episodes


class LearnerRunner:
    """Collects a segment and learns from it. States go in and come out; only the replay buffer is kept."""

    def __init__(
        self,
        task: ControlTask,
        sharding: PopulationSharding,
        seed: int,
        learner: Learner,
        like: Any,
        policy: Policy,
    ) -> None:
        """`learner` is one fitted member, and `like` has the shapes of its state."""
        self._learner, self._parts, self._members = learner, task.description.parts, sharding.members
        self._task, keys = task, sharding.keys(seed, Stream.NOISE)
        context = StepContext.of(0, keys[0] if self._members else keys, policy)
        self._driver, self.store = drivers.prepare(task, sharding, seed, learner, like, context)
        self.placement, self._on_warp = self._driver.placement, bool(task.device and task.device.on_warp)
        self._keys = jax.device_put(keys, self.placement)

    def initial_state(self, learner_state: Any, policy: Policy) -> TrainingState:
        envs = self._learner.envs * (self._members or 1)
        stats, units = EpisodeStats.empty(envs, len(self._parts)), Units.first(envs, policy)
        return TrainingState(learner_state, self._driver.initial_rollout, stats, units)

    def step(
        self, learner: Learner, state: TrainingState, policy: Policy, step: int, weights: Any = None
    ) -> RlStep:
        """For a population, `learner` is stacked and `weights` has each member's flat weights."""
        replay, context = self.store.replay if self.store else None, StepContext.of(step, self._keys, policy)
        context = context._replace(progress=np.float32(self._task.progress))
        result, units = self._driver.run(
            learner, state.learner, replay, state.rollout, context, policy, state.units, weights
        )
        reward, over, parts = map(np.asarray, (result.reward, result.over, result.parts))
        empty = np.asarray(np.isnan(reward).all(axis=(-2, -1)))
        empty_steps = state.empty_steps + 1 if empty.all() else 0
        if empty_steps >= _MAX_EMPTY_STEPS:
            actions = "every action of every member" if self._members else "every action"
            raise RunError(
                f"For {_MAX_EMPTY_STEPS} steps up to step {step + 1}, {actions} failed, or met a reward "
                "or observation that is NaN or infinite. Check the environment."
            )
        if self._members:
            reward, over, parts = (np.concatenate(x, axis=1) for x in (reward, over, parts))
        stats, metrics = state.episode_stats.record(reward, over, parts, result.abandoned, self._parts)
        after = TrainingState(state.learner, result.rollout, stats, units, empty_steps)
        return RlStep(after, result.update, empty, reward.size, metrics)

    def has_updated(self, step: int) -> bool:
        return step >= iteration.first_update(self._learner)

    def observed(self, moments: Moments, step: int, update: UpdateResult, units: Units) -> Moments:
        """Return the normaliser after the update of one learner, or of several.

        The normaliser stays fixed while the weights do, because it would otherwise move the policy by itself.
        """
        learner = self._learner
        held = moments.seen and step < learner.steps_for(learner.hold)
        if update.moments is None or not np.asarray(update.metrics["lr"]).any() or held:
            return moments
        by_member = np.asarray(update.moments, np.float64).reshape(-1, 3, len(moments.mean))
        origin, mean, m2 = by_member.swapaxes(0, 1)
        counts = np.full(len(mean), learner.samples_per_step)
        return moments.merged(counts, units.origin + (origin + mean), m2)

    # "ledger" and "barren" are keys of stored checkpoints.
    def arrays(self, state: TrainingState) -> Arrays:
        arrays = leaves.named(state.learner, "learner") | leaves.named(state.episode_stats, "ledger")
        arrays |= {"barren": np.array(state.empty_steps)} | state.units.arrays()
        arrays |= {_ON_WARP: np.array(True)} if self._on_warp else {}
        return arrays | self._driver.arrays(state.rollout) | (self.store.arrays() if self.store else {})

    def blocks(self) -> Blocks:
        return self.store.blocks() if self.store else {}

    def restore(self, like: TrainingState, arrays: Arrays) -> TrainingState:
        """Refill the replay buffer, and return the stored state."""
        if self._on_warp != (_ON_WARP in arrays):  # an episode in progress cannot move to other physics
            arrays = arrays | {TASK_CHANGED: np.array(True)}
        state = TrainingState(
            jax.device_put(leaves.rebuilt(like.learner, arrays, "learner"), self.placement),
            self._driver.restored(arrays),
            leaves.rebuilt(like.episode_stats, arrays, "ledger"),
            like.units.restored(arrays),
            int(arrays["barren"]),
        )
        if TASK_CHANGED in arrays:
            units = state.units.restarted(np.ones(len(like.episode_stats.carried), bool))
            state = state._replace(episode_stats=like.episode_stats, units=units)
        if self.store:
            self.store.restore(arrays)
        return state
