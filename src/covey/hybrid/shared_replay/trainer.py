"""A generation of ERL or CEM-RL: train on the buffer, score the members, refit, and keep their steps."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from covey import seeds
from covey.control.device.hardware import find_devices
from covey.control.es import scoring
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Episodes, Transitions
from covey.control.task import ControlTask
from covey.errors import RunError
from covey.evolution import leaves
from covey.evolution.search import Search
from covey.evolution.strategy import require_memory
from covey.hybrid import rows
from covey.hybrid.shared_replay.settings import SharedReplay
from covey.recipe.settings import Recipe
from covey.rl import drivers, iteration
from covey.rl.checks import warn_if_idle
from covey.rl.iteration import StepContext
from covey.rl.learner import Metrics
from covey.rl.networks import Actor
from covey.rl.replay import Replay
from covey.rl.replay_store import ReplayStore, check_memory
from covey.rl.sharding import PopulationSharding
from covey.rl.units import Units
from covey.run.diagnostics.hybrid import CHECKS
from covey.run.protocols import Arrays, Blocks, Row

_MOST_SPOILT = 5  # generations in a row whose updates are thrown away
_ADDED = 1024  # samples that go into the buffer in one call


class Counts(NamedTuple):
    step: int = 0
    updates: int = 0
    latest: int = 0  # samples of the last generation
    spoilt: int = 0
    offered: int = 0  # RL's actors, over the run
    elites: int = 0  # those of them that became one


class RlUpdate(NamedTuple):
    """The RL side after a generation's updates."""

    state: Any
    offered: Any  # [places, weights]
    exploration: Any
    metrics: Metrics
    sound: Any


class SharedReplayTrainer:
    checks = CHECKS

    def __init__(self, recipe: Recipe, task: ControlTask, policy: Policy) -> None:
        assert isinstance(recipe.method, SharedReplay)  # the catalog pairs them
        self._method, self._seed, self._policy, self._counts = recipe.method, recipe.seed, policy, Counts()
        self._parts, self._strategy = task.description.parts, recipe.method.evolving
        self._units = Units.first(1, policy)
        self._shift = self._strategy.shift_for(task.survival_bonus)
        with recipe.method.explained(tracing=True):
            self._prepare(task, PopulationSharding(find_devices(recipe.compute)[:1]))
        warn_if_idle(self._learner, recipe.budget.samples or 0, "method.learner")

    def _prepare(self, task: ControlTask, lanes: PopulationSharding) -> None:
        method, policy, size = self._method, self._policy, self._policy.weights.size
        what = f'"{method.name}" holds {method.population:,} members of {size:,} weights'
        require_memory(what, method.population * size, 3, "Use a smaller method.population.")
        # With one sample a round, whatever the learner counts in samples follows those of the run.
        self._learner = method.learner.model_copy(update={"envs": 1, "rollout": 1}).fitted(Actor(policy))
        self._key = lanes.keys(self._seed, seeds.Stream.NOISE)
        first = self._learner, policy.weights, lanes.keys(self._seed, seeds.Stream.WEIGHTS)
        self._state = lanes.program(iteration.first_state, *first)(*first)
        fresh = drivers.blank_samples(self._learner, self._state, self._occasion(), _ADDED)
        check_memory(fresh, self._learner.buffer, lanes.memory)

        strategy = self._strategy.fitted(size, policy.network.matrices)
        self._search = Search(strategy, policy.weights, self._seed, replacing=True)
        replay = jax.eval_shape(partial(Replay.empty, fresh, self._learner.buffer))
        members = np.tile(policy.weights, (method.places, 1))
        given = self._learner, self._state, replay, members, self._occasion(), *np.zeros(3, np.uint32)
        self._teach = lanes.program(partial(_teach, method), *given)
        self._archive = ReplayStore(fresh, self._learner.buffer, self._teach.sharding)

        observe, self._plain = policy.architecture.normalize, self._learner.actor.greedy()
        self._play = task.contest(policy, method.population, strategy.episodes, observe, self._plain)
        if method.explores:
            self._explore = task.contest(policy, 1, 1, False, self._taught(members, 0).exploration)

    def step(self) -> Row:
        with self._method.explained():
            return self._stepped()

    def _stepped(self) -> Row:
        method, counts, policy = self._method, self._counts, self._policy
        members = self._search.members(np.arange(method.population))
        places, updates = np.arange(method.population)[-method.places :], self._updates()
        taught = self._taught(members[places], updates)
        diverged = ~np.isfinite(taught.offered).all(axis=1) | ~taught.sound
        if spoilt := bool(diverged.all()):
            self._check_spoilt()
            taught, updates = self._taught(members[places], 0), 0
        joined = ~diverged & (updates > 0 and method.offers(counts.step))
        members[places[joined]] = taught.offered[joined]

        starts = seeds.training_seeds(self._seed, counts.step, self._strategy.episodes + 1)
        played = [episodes := self._play(policy, members, starts[:-1], self._plain)]
        fitness = scoring.fitness(episodes, method.population, self._shift)
        metrics = scoring.report(episodes, fitness, self._parts, counts.step)
        if method.explores:
            played.append(self._explore(policy, taught.offered, starts[-1:], taught.exploration))
            metrics["failed"] += int(not played[-1].whole[0])
        search = self._search.told(fitness, members)
        scoring.check_finite(search.mean, counts.step)

        metrics |= {"sigma": self._search.sigma, "updates": updates, "diverged": int(diverged.sum())}
        offered, elites = counts.offered + int(joined.sum()), self._elites(fitness, places[joined])
        if joined.any():
            rewards = scoring.by_member(episodes.reward, method.population)[places[joined]]
            metrics["rl_reward"] = None if np.isnan(rewards).all() else float(np.nanmean(rewards))
            metrics |= {"rl_elites": elites, "rl_elite_rate": (counts.elites + elites) / offered}
        samples = sum(int(some.length.sum()) for some in played)
        held = policy.moments.seen and self._archive.total < self._learner.hold
        held = held or (
            scoring.at_rest(self._strategy, counts.step) and (search.mean == policy.weights).all()
        )
        metrics |= self._units.row()
        self._keep(played)
        self._policy = policy.trained(
            search.mean, policy.moments if held else scoring.observed(policy, episodes)
        )
        self._search, self._state = search, taught.state
        self._counts = Counts(
            step=counts.step + 1,
            updates=counts.updates + updates,
            latest=samples,
            spoilt=counts.spoilt + 1 if spoilt else 0,
            offered=offered,
            elites=counts.elites + elites,
        )
        return rows.row(samples, metrics, {name: float(x) for name, x in taught.metrics.items() if updates})

    def _updates(self) -> int:
        if self._archive.total < max(self._learner.warmup, 1):
            return 0
        if self._method.updates != "dynamic":
            return self._method.updates
        return max(self._counts.latest // self._learner.samples_per_update, 1)

    def _taught(self, members: NDArray[np.float32], updates: int) -> RlUpdate:
        numbers = updates, self._counts.updates % 2**32, min(self._archive.total, 2**31)
        given = self._learner, self._state, self._archive.replay, members, self._occasion()
        state, *rest = self._teach(*given, *np.array(numbers, np.uint32))
        return RlUpdate(state, *jax.tree.map(np.asarray, rest))

    def _check_spoilt(self) -> None:
        if self._counts.spoilt + 1 >= _MOST_SPOILT:
            raise RunError(
                f"For {_MOST_SPOILT} steps up to step {self._counts.step + 1}, RL's loss or weights "
                "became NaN or infinite. Train a new run with a lower method.learner.lr; "
                "model.init can start it from this one."
            )

    def _elites(self, fitness: NDArray[np.float64], which: NDArray[np.int64]) -> int:
        """How many of these members are elites. A tie at the edge does not make one."""
        ranked = np.where(np.isnan(fitness), -np.inf, fitness)
        return int(((ranked >= ranked[which, None]).sum(axis=1) <= self._strategy.elites).sum())

    def _keep(self, played: list[Episodes]) -> None:
        """The steps before a failure may be on the way to it, so none of that episode's are kept."""
        whole = [steps for some in played for steps in some.steps[some.whole] if steps is not None]
        if whole:
            steps = Transitions(*map(np.concatenate, zip(*whole, strict=True)))
            in_a_row = Transitions(*(x[:, None] for x in steps))  # as if one environment had played them all
            self._units = self._units.anchored(self._learner.ordinary_rewards, in_a_row, self._policy)
            self._archive.extend(self._units.narrowed(steps))

    def _occasion(self) -> StepContext:
        return StepContext.of(self._counts.step, self._key, self._policy, self._units)

    def model(self) -> Policy:
        return self._policy

    def state(self) -> Arrays:
        counts = {name: np.array(count) for name, count in self._counts._asdict().items()}
        own = leaves.named(self._state, "learner") | self._units.arrays()
        return counts | own | self._search.arrays() | self._archive.arrays()

    def blocks(self) -> Blocks:
        return self._archive.blocks()

    def restore(self, state: Arrays) -> None:
        self._counts = Counts(*(int(state[name]) for name in Counts._fields))
        self._state = jax.device_put(leaves.rebuilt(self._state, state, "learner"), self._teach.sharding)
        self._search, self._units = self._search.restored(state), self._units.restored(state)
        self._archive.restore(state)


def _teach(
    method: SharedReplay,
    learner: Any,
    state: Any,
    replay: Replay,
    members: Array,
    occasion: StepContext,
    updates: Array,
    done: Array,
    samples: Array,
) -> RlUpdate:
    """The number of updates is an argument like any other, so this is compiled once.

    `done` and `samples` are the run's updates and samples so far.
    """

    def repeat(update: Any, state: Any) -> tuple[Any, Metrics]:
        def once(number: Array, state: Any) -> tuple[Any, Metrics]:
            picks, key = jax.random.split(jax.random.fold_in(occasion.keys()[1], number))
            batch = replay.sample(picks, learner.batch)
            state, metrics = iteration.updated(learner, update, occasion, state, batch, key, done + number)
            return state, iteration.averaged(metrics)

        def add(number: Array, carry: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
            state, metrics = once(number, carry[0])
            return state, jax.tree.map(lambda total, x: total + x / updates, carry[1], metrics)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(once, updates, state)[1])
        result: tuple[Any, Metrics] = jax.lax.fori_loop(jnp.uint32(0), updates, add, (state, zeros))
        return result

    lr = learner.lr_schedule.at(learner.lr, occasion.step)  # schedules count generations
    now = learner.at(samples).model_copy(update={"lr": lr})
    state, offered, metrics = method.trained(now, state, members, repeat)
    exploration = iteration.exploration(learner, state, samples)
    return RlUpdate(state, offered, exploration, metrics | {"lr": lr}, iteration.finite((state, metrics)))
