"""Segments from the workers. The episodes in progress are kept here as seeds and actions, so any worker can
take them up: after a resume, or in place of one that was lost."""

import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.control.host.pool import WorkerPool
from covey.control.host.segments import Collect, Collected, Positions
from covey.control.host.worker_handle import WorkerHandle
from covey.control.policy.distributions import ActionNoise, Exploration
from covey.control.policy.network import Carry
from covey.control.policy.policy import Policy
from covey.control.rollout.types import Segment, Transitions
from covey.run.protocols import Arrays
from covey.system import timing

log = logging.getLogger(__name__)


class HostRolloutState(NamedTuple):
    """The episodes in progress."""

    positions: Positions
    history: tuple[NDArray[Any], ...]  # the actions of the latest segments, back to the oldest one's start
    carry: Carry[NDArray[Any]] = ()  # empty before the first segment

    def arrays(self) -> Arrays:
        named = {**self.positions._asdict(), "actions": np.concatenate(self.history)}
        named |= {f"carry.{i}": array for i, array in enumerate(self.carry)}
        return {f"episodes.{name}": array for name, array in named.items()}

    @classmethod
    def of(cls, arrays: Arrays) -> "HostRolloutState":
        positions = Positions(*(arrays[f"episodes.{name}"] for name in Positions._fields))
        count = sum(name.startswith("episodes.carry.") for name in arrays)
        carry = tuple(arrays[f"episodes.carry.{i}"] for i in range(count))
        return cls(positions, (arrays["episodes.actions"],), carry)


class Collector:
    def __init__(self, pool: WorkerPool, envs: int, steps: int, seed: int) -> None:
        self._pool, self._shape, self._seed = pool, (steps, envs), seed
        self._shares = np.array_split(np.arange(envs), min(envs, pool.processes))
        self._reached: dict[WorkerHandle, HostRolloutState] = {}

    def first(self) -> HostRolloutState:
        description, envs = self._pool.description, self._shape[1]
        seen, taken = description.observations, description.actions
        dtype = "float64" if description.double and not seen.pixels else seen.dtype
        positions = Positions(
            np.zeros(envs, np.int64), np.zeros(envs, np.int64), np.zeros((envs, seen.features), dtype)
        )
        return HostRolloutState(positions, (np.zeros((0, envs, *taken.shape), taken.dtype),))

    @timing.part("episodes")
    def collect(
        self,
        before: HostRolloutState,
        policy: Policy,
        exploration: Exploration,
        step: int,
        members: Any = None,
    ) -> tuple[HostRolloutState, Segment, NDArray[np.bool_]]:
        """The next segment, and which episodes were given up at its start, because a worker was lost.

        `members` are weights that share the environments equally. Then `exploration` has a row for each.
        """
        noise, reached, self._reached = self._noise(step, policy.head.outputs), self._reached, {}
        abandoned, used = np.zeros(self._shape[1], bool), {}
        carry = before.carry or policy.initial_carry(self._shape[1])

        def job(share: int, worker: WorkerHandle, tries: int) -> Collect:
            rows, used[share] = self._shares[share], worker
            positions, history = Positions(*(x[rows] for x in before.positions)), None
            if tries:  # past any episode that the lost worker could have begun
                episode = positions.episode + tries * (self._shape[0] + 1)
                positions, abandoned[rows] = positions._replace(episode=episode, age=0 * positions.age), True
            if reached.get(worker) is not before:
                history = np.concatenate([actions[:, rows] for actions in before.history])
            ids = self._pool.standing_ids[: len(rows)]
            own = ActionNoise(*(x[:, rows] for x in noise))
            acting, weights, tolerant = exploration, None, self._pool.tolerant
            if members is not None:
                acting, weights = _taken((exploration, members), rows * len(members) // self._shape[1])
            start = positions, tuple(x[rows] for x in carry), history
            return Collect(policy, acting, own, self._seed, rows, ids, *start, tolerant, weights)

        replies: list[Collected] = self._pool.deal(len(self._shares), job)
        if any(reply.strayed for reply in replies):
            log.warning(
                "The environment has changed since the checkpoint, or it rounds differently: an episode in "
                "progress went differently when it was replayed. It goes on from where the replay led."
            )
        positions = Positions(*map(np.concatenate, zip(*(reply.positions for reply in replies), strict=True)))
        columns = zip(*((r.played, r.segment.parts, *r.segment.transitions) for r in replies), strict=True)
        played, parts, *fields = (x[0] if len(x) == 1 else np.concatenate(x, axis=1) for x in columns)
        carry = tuple(map(np.concatenate, zip(*(reply.carry for reply in replies), strict=True)))
        history = _latest((*before.history, played), int(positions.age.max()))
        after = HostRolloutState(positions, history, carry)
        self._reached = dict.fromkeys(used.values(), after)
        return after, Segment(Transitions(*fields), parts), abandoned

    def _noise(self, step: int, outputs: int) -> ActionNoise:
        rng = np.random.default_rng(seeds.entropy(self._seed, seeds.Stream.ACTIONS, step))
        return ActionNoise.drawn(rng, self._shape, outputs)


def _taken(rows: Any, which: NDArray[np.int64]) -> Any:
    """Of arrays in nested tuples. A number becomes a column, to go with a row of outputs."""
    if not isinstance(rows, tuple):
        return rows[which, None] if rows.ndim == 1 else rows[which]
    return getattr(rows, "_make", tuple)(_taken(inner, which) for inner in rows)


def _latest(history: tuple[NDArray[Any], ...], steps: int) -> tuple[NDArray[Any], ...]:
    """Exactly the last `steps`, in at least one piece."""
    kept = []
    for actions in reversed(history):
        kept.append(actions[max(len(actions) - steps, 0) :])
        if (steps := steps - len(actions)) <= 0:
            break
    return tuple(reversed(kept))
