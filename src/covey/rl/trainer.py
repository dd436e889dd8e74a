"""Training a policy with any learner: each step collects a segment, then updates."""

from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from covey.control.device.hardware import find_devices
from covey.control.policy.normalizer import Moments
from covey.control.policy.policy import Policy
from covey.control.task import ControlTask
from covey.errors import RunError
from covey.evolution import leaves
from covey.recipe.settings import Recipe
from covey.recipe.user_method import blamed
from covey.reference import Reference
from covey.rl import drivers, iteration
from covey.rl.checks import CHECKS, steps_in, warn_if_idle
from covey.rl.episode_stats import EpisodeStats
from covey.rl.learner import Learner
from covey.rl.networks import Actor
from covey.rl.sharding import PopulationSharding
from covey.rl.units import Units
from covey.run.protocols import Arrays, Blocks, Row
from covey.seeds import Stream

MOST_BARREN = 5  # steps in a row without one sound sample


def observed(moments: Moments, learner: Learner, step: int, seen: Any, lr: Any, units: Units) -> Moments:
    """The normaliser after a round. `seen` is `Learnt.moments`, of one learner or of several, as is `lr`.

    It stays while the weights do, or it alone would move the policy.
    """
    if seen is None or not np.asarray(lr).any() or (moments.seen and step < learner.steps_for(learner.hold)):
        return moments
    origin, mean, m2 = np.asarray(seen, np.float64).reshape(-1, 3, len(moments.mean)).swapaxes(0, 1)
    return moments.merged(np.full(len(mean), learner.samples_per_step), units.origin + (origin + mean), m2)


class RlTrainer:
    checks = CHECKS

    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, Learner)  # the catalog pairs them
        own = Reference.parse(recipe.method.name)
        with blamed(own.name) if own else nullcontext():
            self._prepare(recipe, task, policy, recipe.method.fitted(Actor(policy)))
        warn_if_idle(recipe.method, steps_in(recipe.budget, recipe.method.samples_per_step))

    def _prepare(self, recipe: Recipe, task: ControlTask, policy: Policy, learner: Learner) -> None:
        self._policy, self._parts, self._step, self._barren = policy, task.description.parts, 0, 0
        lanes = PopulationSharding(find_devices(recipe.compute)[:1])
        self._key = lanes.keys(recipe.seed, Stream.NOISE)
        arguments = learner, policy.weights, lanes.keys(recipe.seed, Stream.WEIGHTS)
        self._state = lanes.program(iteration.first_state, *arguments)(*arguments)
        self._driver, self._archive = drivers.prepare(
            task, lanes, recipe.seed, learner, self._state, self._occasion()
        )
        self._learner: Learner = jax.device_put(learner, self._driver.place)
        self._underway, self._ledger = self._driver.first, EpisodeStats.blank(learner.envs, len(self._parts))
        self._units = Units.first(learner.envs, policy)

    def step(self) -> Row:
        replay = self._archive.replay if self._archive else None
        done, units = self._driver.run(
            self._learner, self._state, replay, self._underway, self._occasion(), self._policy, self._units
        )
        reward = np.asarray(done.reward)
        ledger, metrics = self._ledger.entered(reward, done.over, done.parts, done.abandoned, self._parts)
        if not np.isnan(reward).all():
            metrics |= self._adopt(done.learnt, units) | units.row()
        elif self._barren + 1 < MOST_BARREN:
            self._barren += 1
        else:
            raise RunError(
                f"For {MOST_BARREN} steps up to step {self._step + 1}, every action failed, or met a reward "
                "or observation that is NaN or infinite. Check the environment."
            )
        self._underway, self._ledger, self._units, self._step = done.underway, ledger, units, self._step + 1
        return {"samples": reward.size} | {f"train/{key}": x for key, x in metrics.items()}

    def _adopt(self, learnt: iteration.UpdateResult, units: Units) -> Row:
        if not learnt.sound:
            raise RunError(
                f"At step {self._step + 1} the loss or the weights became NaN or infinite, and resuming "
                "would repeat that. Train a new run with a lower method.lr; "
                "model.init can start it from this one."
            )
        lr = learnt.metrics["lr"]
        moments = observed(self._policy.moments, self._learner, self._step, learnt.moments, lr, units)
        if self._archive and learnt.fresh:
            self._archive.add(learnt.fresh)
        self._state, self._barren = learnt.state, 0
        self._policy = self._policy.trained(np.asarray(learnt.weights), moments)
        updated = self._step >= iteration.first_update(self._learner)
        return {name: float(x) for name, x in learnt.metrics.items()} if updated else {}

    def _occasion(self) -> iteration.StepContext:
        return iteration.StepContext.of(self._step, self._key, self._policy)

    def model(self) -> Policy:
        return self._policy

    def state(self) -> Arrays:
        counters = {"step": np.array(self._step), "barren": np.array(self._barren)}
        own = leaves.named(self._state, "learner") | leaves.named(self._ledger, "ledger")
        buffer = self._archive.arrays() if self._archive else {}
        return counters | own | buffer | self._units.arrays() | self._driver.arrays(self._underway)

    def blocks(self) -> Blocks:
        return self._archive.blocks() if self._archive else {}

    def restore(self, state: Arrays) -> None:
        self._step, self._barren = int(state["step"]), int(state["barren"])
        self._state = jax.device_put(leaves.rebuilt(self._state, state, "learner"), self._driver.place)
        self._ledger = leaves.rebuilt(self._ledger, state, "ledger")
        self._underway, self._units = self._driver.restored(state), self._units.restored(state)
        if self._archive:
            self._archive.restore(state)
