"""Training a policy with any learner: each step collects a segment, then updates."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from covey import catalog, seeds
from covey.control.device.hardware import Program, find_devices, memory_of
from covey.control.moments import Moments
from covey.control.policy import Policy
from covey.control.segments import Transitions
from covey.control.task import ControlTask
from covey.errors import RunError, UsageError
from covey.evolution import leaves
from covey.recipe.own import blamed
from covey.recipe.settings import Recipe
from covey.rl import drivers, rounds
from covey.rl.archive import Archive, row_bytes
from covey.rl.checks import CHECKS, warn_if_idle
from covey.rl.learner import Learner
from covey.rl.ledger import Ledger
from covey.rl.networks import Actor
from covey.rl.off_policy import ReplayLearner
from covey.rl.replay import Replay
from covey.run.protocols import Arrays, Blocks, Row

_MOST_BARREN = 5  # steps in a row without one sound sample
_SEGMENT_COPIES = 6  # in the worker, on the way, joined, on the device, mended and standardised


class RlTrainer:
    checks = CHECKS

    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, Learner)  # the catalog pairs them
        own = catalog.split_file_name(recipe.method.name)
        with blamed(own[1]) if own else nullcontext():
            self._prepare(recipe, task, policy, recipe.method.fitted(Actor(policy)))
        warn_if_idle(recipe.method, recipe.budget)

    def _prepare(self, recipe: Recipe, task: ControlTask, policy: Policy, learner: Learner) -> None:
        """All is compiled now, so that a run's clock counts only training."""
        self._policy, self._parts, self._step, self._barren = policy, task.description.parts, 0, 0
        self._key, weights, starts = (
            seeds.entropy(recipe.seed, stream, 2).generate_state(2)
            for stream in (seeds.Stream.NOISE, seeds.Stream.WEIGHTS, seeds.Stream.EPISODES)
        )
        device = (task.device.devices if task.device else find_devices(recipe.compute))[0]
        arguments = learner, policy.weights, weights
        self._state = Program(_first_state, [device], *arguments, advice=drivers.ADVICE)(*arguments)

        segment = drivers.blank_segment(learner, self._state, self._occasion())
        fresh = jax.eval_shape(partial(jax.tree.map, lambda x: x.reshape(-1, *x.shape[2:])), segment)
        capacity = learner.buffer if isinstance(learner, ReplayLearner) else 0
        _check_memory(fresh, capacity, memory_of(device))
        replay = jax.eval_shape(partial(Replay.empty, fresh, capacity)) if capacity else None
        shapes = learner, self._state, replay, self._occasion()
        self._driver: drivers.Driver = (
            drivers.OnDevice(task.device, starts, *shapes)
            if task.device
            else drivers.OnHost(task.pool, device, recipe.seed, *shapes)
        )
        self._archive = Archive(fresh, capacity, self._driver.place) if capacity else None
        self._learner: Learner = jax.device_put(learner, self._driver.place)
        self._underway, self._ledger = self._driver.first, Ledger.blank(learner.envs, len(self._parts))

    def step(self) -> Row:
        replay = self._archive.replay if self._archive else None
        done = self._driver.run(
            self._learner, self._state, replay, self._underway, self._occasion(), self._policy
        )
        reward, ledger, lost = np.asarray(done.reward), self._ledger, 0
        if done.abandoned is not None and (lost := int(done.abandoned.sum())):
            ledger = ledger.abandoned(done.abandoned)
        ledger, whole, failed = ledger.after(reward, np.asarray(done.over), np.asarray(done.parts))
        metrics = ledger.summary(self._parts) | {"episodes": whole, "failed": failed + lost}
        if not np.isnan(reward).all():
            metrics |= self._adopt(done.learnt, reward.size)
        elif self._barren + 1 < _MOST_BARREN:
            self._barren += 1
        else:
            raise RunError(
                f"For {_MOST_BARREN} steps up to step {self._step + 1}, every action failed, or met a reward "
                "or observation that is NaN or infinite. Check the environment."
            )
        self._underway, self._ledger, self._step = done.underway, ledger, self._step + 1
        return {"samples": reward.size} | {f"train/{key}": x for key, x in metrics.items()}

    def _adopt(self, learnt: rounds.Learnt, samples: int) -> Row:
        if not learnt.sound:
            raise RunError(
                f"At step {self._step + 1} the loss or the weights became NaN or infinite, and resuming "
                "would repeat that. Train a new run with a lower method.lr, or smaller rewards and "
                "observations; model.init can start it from this one."
            )
        moments: Moments = self._policy.moments
        held = moments.seen and self._step < self._learner.steps_for(self._learner.hold)
        if learnt.moments is not None and not held:
            origin, mean, m2 = np.asarray(learnt.moments, np.float64)[:, None]
            moments = moments.merged(np.array([samples]), origin + mean, m2)
        if self._archive and learnt.fresh:
            self._archive.add(learnt.fresh)
        self._state, self._barren = learnt.state, 0
        self._policy = self._policy.trained(np.asarray(learnt.weights), moments)
        updated = self._step >= rounds.first_update(self._learner)
        return {name: float(x) for name, x in learnt.metrics.items()} if updated else {}

    def _occasion(self) -> rounds.Occasion:
        arrays: Any = np.uint32(self._step % 2**32), self._key, self._policy.standardizer
        return rounds.Occasion(*arrays)

    def model(self) -> Policy:
        return self._policy

    def state(self) -> Arrays:
        counters = {"step": np.array(self._step), "barren": np.array(self._barren)}
        own = leaves.named(self._state, "learner") | leaves.named(self._ledger, "ledger")
        buffer = self._archive.arrays() if self._archive else {}
        return counters | own | buffer | self._driver.arrays(self._underway)

    def blocks(self) -> Blocks:
        return self._archive.blocks() if self._archive else {}

    def restore(self, state: Arrays) -> None:
        self._step, self._barren = int(state["step"]), int(state["barren"])
        self._state = jax.device_put(leaves.rebuilt(self._state, state, "learner"), self._driver.place)
        self._ledger = leaves.rebuilt(self._ledger, state, "ledger")
        self._underway = self._driver.restored(state)
        if self._archive:
            self._archive.restore(state)


def _first_state(learner: Learner, weights: jax.Array, key: jax.Array) -> Any:
    return learner.init(learner.actor.parameters(weights), jax.random.wrap_key_data(key, impl="threefry2x32"))


def _check_memory(fresh: Transitions, capacity: int, total: int) -> None:
    row, samples = row_bytes(fresh), len(fresh.reward)
    has = f"and there is {total / 2**30:,.1f} GiB of memory"
    if (needed := _SEGMENT_COPIES * row * samples) > total:
        raise UsageError(
            f"A step of {samples:,} samples needs about {needed / 2**30:,.1f} GiB, {has}. "
            "Use a smaller method.envs or method.rollout."
        )
    if capacity > (fits := (total - needed) // (2 * row)):
        raise UsageError(
            f"method.buffer = {capacity:,} samples takes {capacity * row / 2**30:,.1f} GiB, twice that "
            f"while a run resumes, {has}. At most {fits:,} fit."
        )
