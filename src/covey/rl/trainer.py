"""Trains a policy with any learner: each step collects a segment, and then updates."""

from contextlib import nullcontext

import jax
import numpy as np

from covey.control.device.hardware import find_devices
from covey.control.policy.policy import Policy
from covey.control.task import ControlTask
from covey.errors import RunError
from covey.recipe.settings import Recipe
from covey.recipe.user_method import blamed
from covey.reference import Reference
from covey.rl import iteration
from covey.rl.checks import CHECKS, steps_in, warn_if_idle
from covey.rl.learner import Learner
from covey.rl.networks import Actor
from covey.rl.runner import LearnerRunner
from covey.rl.sharding import PopulationSharding
from covey.run.protocols import Arrays, Blocks, Row, Trainer
from covey.seeds import Stream


class RlTrainer(Trainer):
    checks = CHECKS

    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, Learner)  # the catalog pairs them
        own = Reference.parse(recipe.method.name)
        with blamed(own.name) if own else nullcontext():
            self._prepare(recipe, task, policy, recipe.method.fitted(Actor(policy)))
        warn_if_idle(recipe.method, steps_in(recipe.budget, recipe.method.samples_per_step))

    def _prepare(self, recipe: Recipe, task: ControlTask, policy: Policy, learner: Learner) -> None:
        self._policy, self._step = policy, 0
        sharding = PopulationSharding(find_devices(recipe.compute)[:1])
        arguments = learner, policy.weights, sharding.keys(recipe.seed, Stream.WEIGHTS)
        state = sharding.program(iteration.first_state, *arguments)(*arguments)
        self._runner = LearnerRunner(task, sharding, recipe.seed, learner, state, policy)
        self._learner: Learner = jax.device_put(learner, self._runner.placement)
        self._state = self._runner.initial_state(state, policy)

    def step(self) -> Row:
        runner, policy = self._runner, self._policy
        state, update, empty, samples, metrics = runner.step(self._learner, self._state, policy, self._step)
        if not empty:
            if not update.finite:
                raise RunError(
                    f"At step {self._step + 1} the loss or the weights became NaN or infinite, and resuming "
                    "would repeat that. Train a new run with a lower method.lr; "
                    "model.init can start it from this one."
                )
            moments = runner.observed(policy.moments, self._step, update, state.units)
            if runner.store and update.fresh:
                runner.store.add(update.fresh)
            state = state._replace(learner=update.state)
            policy = policy.trained(np.asarray(update.weights), moments)
            if runner.has_updated(self._step):
                metrics |= {name: float(x) for name, x in update.metrics.items()}
            metrics |= state.units.row()
        self._state, self._policy, self._step = state, policy, self._step + 1
        return {"samples": samples} | {f"train/{key}": x for key, x in metrics.items()}

    def model(self) -> Policy:
        return self._policy

    def state(self) -> Arrays:
        return {"step": np.array(self._step)} | self._runner.arrays(self._state)

    def blocks(self) -> Blocks:
        return self._runner.blocks()

    def restore(self, state: Arrays) -> None:
        self._step, self._state = int(state["step"]), self._runner.restore(self._state, state)
