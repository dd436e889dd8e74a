"""Sharing episodes among worker processes, with results that do not depend on how they were shared."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.control.envs.batched import WHOLE_BATCH, IsJaxEnv
from covey.control.envs.layout import Layout
from covey.control.envs.registry import EnvSource
from covey.control.host.episodes import EpisodeJob
from covey.control.host.reference_batch import ReferenceJob
from covey.control.host.segments import SegmentResult
from covey.control.host.worker import Checked, Failed, Played, Ready, Sampled
from covey.control.host.worker_handle import WorkerHandle, WorkerLost
from covey.control.policy.distributions import Exploration
from covey.control.policy.policy import Policy
from covey.control.repeatability import Audit, Check, RecordedEpisode
from covey.control.rollout.backend import PopulationEvaluator, Weights
from covey.control.rollout.types import MARKS, Cutoff, Episodes
from covey.errors import RunError, UsageError
from covey.recipe.settings import ComputeSettings, TaskSettings
from covey.system import signals
from covey.system.child_process import POLL_SECONDS

Rows = NDArray[np.int64]

# A robot's Python runs between the physics steps, on one core. More threads than this would wait for it.
THREADS_PER_PROCESS = 4
_ROBOT_CHUNK, _GYM_CHUNK = 128, 32
_JOB_BYTES = 2**26  # the limit on one job's weights and moments, unless a single episode needs more
# When episodes may fail, a dispatched job is tried this often, because an episode that kills its worker loses
# the whole job.
_TRIES = 3

log = logging.getLogger(__name__)


class WorkerPool:
    def __init__(
        self,
        source: EnvSource,
        task: TaskSettings,
        compute: ComputeSettings,
        max_episodes: int,
        persistent: int,
        directory: Path,
    ) -> None:
        """`max_episodes` is the most episodes that one call of `play` will ask for.

        Each worker also has `persistent` environments for RL's segments, which `play` does not use.
        """
        import loky  # imported late, so that a misspelt environment is reported without waiting for it

        self._source, self._task, self._directory = source, task, directory
        self._size = min(compute.chunk or _ROBOT_CHUNK, max_episodes)
        self.persistent_ids = self._size + np.arange(persistent, dtype=np.int32)
        self.draft = 0  # the level of draft physics on which training plays
        self.tolerant, self._warned = task.on_error == "rank-last", False
        cores = min(compute.workers or loky.cpu_count(), max_episodes)
        shares = [
            len(share) for share in np.array_split(range(cores), math.ceil(cores / THREADS_PER_PROCESS))
        ]
        self._workers: list[WorkerHandle] = []
        self._jobs: dict[WorkerHandle, Rows] = {}
        try:
            # The first worker says what kind of environment this is, and so how many more to start.
            self._start(shares[0])
            ready = self._wait_for_first()
            self.description, self.files = ready.description, ready.files
            for threads in shares[1:] if self.description.threaded else [1] * (cores - 1):
                self._start(threads)
            self._trusted, self._audits = source.stock or self.description.nondeterministic, 0
            self._reference = None if self._trusted else self._check(min(self._size + persistent, 2))
            if self._reference and self._reference.double:  # whatever the observation space declares
                self.description = replace(self.description, double=True)
        except BaseException:
            self.close()
            raise
        self.chunk = (
            self._size if self.description.threaded else min(compute.chunk or _GYM_CHUNK, max_episodes)
        )
        self.processes = len(self._workers)
        self.at_once = self.chunk * self.processes
        self.survival_bonus = source.survival_bonus or self.description.survival_bonus

    def at_once_on(self, cores: int) -> int:
        """Return `at_once` for a pool like this one on another machine."""
        return self.chunk * math.ceil(cores / (THREADS_PER_PROCESS if self.description.threaded else 1))

    def arrange(self, layout: Layout) -> None:
        self.description = self.description.arranged(layout)

    def play(
        self,
        policy: Policy,
        seeds: NDArray[np.int64],
        weights: Weights | None = None,
        observe: bool = False,
        cutoff: Cutoff | None = None,
        draft: int | None = None,
        measure: bool = False,
        record: Exploration | None = None,
    ) -> Episodes:
        """Play one episode for each seed. `weights` is called for each job's episodes as they are needed."""
        n, tolerant, draft = len(seeds), self.tolerant, self.draft if draft is None else draft
        features = policy.layout.features if observe else 0
        results = Episodes.failed(n, len(self.description.parts), features)
        results.steps = None if record is None else np.full(n, None)
        results.figures = np.full(n, None) if measure else None
        if cutoff:
            results.curve, results.stopped = np.full((n, len(MARKS)), np.nan), np.zeros(n, bool)
        chunk = self.batch(policy.weights.size if weights else 0, features)
        rounds = math.ceil(n / (self.processes * chunk))
        waiting = deque(np.array_split(np.arange(n), min(n, self.processes * rounds)))
        while waiting or self._jobs:
            for worker in self._workers:
                if waiting and worker.ready and worker not in self._jobs:
                    rows = self._jobs[worker] = waiting.popleft()
                    own = weights(rows) if weights else None
                    worker.send(
                        EpisodeJob(
                            policy, seeds[rows], own, observe, tolerant, record, cutoff, draft, measure
                        )
                    )
                    del own  # free these weights before the next job's are made
            for worker, reply in self._replies():
                if isinstance(reply, Played):
                    results[self._jobs.pop(worker)] = reply.episodes
                    self._tolerate(reply.tolerated)
                elif isinstance(reply, WorkerLost) and tolerant and worker.ready:
                    waiting.extend(self._recover(worker, str(reply)))
                elif not isinstance(reply, Ready):
                    raise self._fatal_error(worker, reply)
        return results

    def batch(self, weights: int, features: int) -> int:
        """Return the most episodes in a job, if each has this many `weights` and observed `features`."""
        return max(1, min(self.chunk, _JOB_BYTES // max(4 * weights + 64 * features, 1)))

    def audit(self, policy: Policy | None, seed: int) -> None:
        """Check again that the environment is repeatable.

        At the first, second, fourth call and so on, `policy` also plays a whole episode twice.
        """
        self._audits += 1
        if self._trusted:
            return
        policies = [policy if self._audits.bit_count() == 1 else None] + [None] * (self.processes - 1)
        for reply in self._ask([Audit(self._reference, own_policy, seed) for own_policy in policies]):
            if isinstance(reply, Failed):
                raise (UsageError if self._audits == 1 else RunError)(f"The environment {reply.cause}")

    def population_evaluator(
        self, policy: Policy, members: int, episodes: int, observe: bool, record: Exploration | None = None
    ) -> PopulationEvaluator:
        def play(
            policy: Policy, weights: NDArray[np.float32], starts: Rows, record: Exploration | None = None
        ) -> Episodes:
            return self.play(
                policy,
                np.tile(starts, members),
                lambda rows: weights[rows // episodes],
                observe,
                record=record,
            )

        return play

    def sample(self, count: int, seed: int) -> NDArray[Any]:
        """Return the features [count, features] of observations reached by random actions in one worker."""
        layout = self.description.layout
        (reply,) = self.dispatch(
            1, lambda _, __, tries: ReferenceJob(count, seed + tries, self.tolerant, layout)
        )
        features: NDArray[Any] = reply.features
        return features

    def dispatch(self, count: int, job: Callable[[int, WorkerHandle, int], Any]) -> list[Any]:
        """Send `job(index, worker, tries so far)` to each of the first `count` workers, and return the
        replies.
        """
        replies: dict[int, Any] = {}
        tries = [0] * count
        while len(replies) < count:
            for index, worker in enumerate(self._workers[:count]):
                if worker.ready and index not in replies and worker not in self._jobs:
                    self._jobs[worker] = np.array([index])
                    worker.send(job(index, worker, tries[index]))
                    tries[index] += 1
            for worker, reply in self._replies():
                index = self._workers.index(worker)
                if isinstance(reply, Sampled | SegmentResult):
                    del self._jobs[worker]
                    replies[index] = reply
                    self._tolerate(reply.tolerated)
                elif (
                    isinstance(reply, WorkerLost) and self.tolerant and worker.ready and tries[index] < _TRIES
                ):
                    self._recover(worker, str(reply))
                elif not isinstance(reply, Ready):
                    raise self._fatal_error(worker, reply)
        return [replies[index] for index in range(count)]

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        while self._workers:
            worker = self._workers.pop()
            worker.end(gently=worker.ready and worker not in self._jobs)

    def _check(self, envs: int) -> RecordedEpisode | None:
        (reply,) = self._ask([Check(envs)])
        if isinstance(reply, Failed):
            raise UsageError(f"{self._task.name} {reply.cause}")
        self.files = sorted({*self.files, *reply.files})
        if reply.drawn:
            self._compare_processes(reply.reference)
        return reply.reference

    def _compare_processes(self, reference: RecordedEpisode | None) -> None:
        """Compare with another process, since all copies in one share what their module drew at import."""
        if len(self._workers) == 1:  # use two processes in turn, in case only one copy can run
            self._replace(self._workers[0], gently=True)
        for reply in self._ask([Audit(reference, None, 0, "process")] * len(self._workers)):
            if isinstance(reply, Failed):
                raise UsageError(f"{self._task.name} {reply.cause}")

    def _ask(self, jobs: list[Check] | list[Audit]) -> list[Checked | Failed]:
        """Send one check to each of the first workers, and return the replies.

        A hang or a crash here says nothing about repeatability, so it is reported only if the run itself
        meets it.
        """
        replies: dict[int, Checked | Failed] = {}
        while len(replies) < len(jobs):
            for index, (worker, job) in enumerate(zip(self._workers, jobs, strict=False)):
                if worker.ready and index not in replies and worker not in self._jobs:
                    self._jobs[worker] = np.array([index])
                    worker.send(job)
            for worker, reply in self._replies():
                if worker in self._jobs:
                    (index,) = self._jobs.pop(worker).tolist()
                    if isinstance(reply, WorkerLost):
                        self._replace(worker)
                    replies[index] = Checked() if isinstance(reply, WorkerLost) else reply
                elif not isinstance(reply, Ready):
                    raise self._fatal_error(worker, reply)
        return list(replies.values())

    def _replace(self, worker: WorkerHandle, gently: bool = False) -> None:
        del self._workers[index := self._workers.index(worker)]
        worker.end(gently)
        self._start(worker.threads, index)

    def _start(self, threads: int, index: int | None = None) -> None:
        try:
            size = self._size + len(self.persistent_ids)
            worker = WorkerHandle(self._source, size, threads, self._directory, self._task.timeout)
            self._workers.insert(len(self._workers) if index is None else index, worker)
        except OSError as error:
            raise RunError(
                f"Could not start a worker process: {error}. If the disk is full, free some space; otherwise "
                "lower compute.workers."
            ) from None

    def _wait_for_first(self) -> Ready:
        while True:
            for _, reply in self._replies():
                if isinstance(reply, Ready):
                    return reply
                if isinstance(reply, IsJaxEnv):
                    raise reply
                cause = reply.cause if isinstance(reply, Failed) else f"It {reply}."
                raise UsageError(f"Could not make {self._task.name}. {cause}")

    def _replies(self) -> Iterator[tuple[WorkerHandle, Any]]:
        """Wait briefly, and yield any replies from the workers that are starting or busy."""
        active = [worker for worker in self._workers if worker in self._jobs or not worker.ready]
        readable = wait([worker.connection for worker in active], POLL_SECONDS)
        signals.check()
        for worker in active:
            try:
                reply = worker.receive(worker.connection in readable)
            except WorkerLost as lost:
                reply = lost
            worker.ready |= isinstance(reply, Ready)
            if reply is not None:
                yield worker, reply

    def _recover(self, worker: WorkerHandle, cause: str) -> list[Rows]:
        """Replace a lost worker, and return the episodes to play again: all but the faulty one."""
        rows, env_id = self._jobs.pop(worker), worker.env_id
        self._replace(worker)
        if len(rows) == 1:
            self._tolerate(cause)
            return []
        if env_id == WHOLE_BATCH:  # halve the batch until the faulty episode is alone
            return np.array_split(rows, 2)
        self._tolerate(cause)
        return [np.delete(rows, env_id)]

    def _tolerate(self, cause: str | None) -> None:
        if cause and not self._warned:
            self._warned = True
            log.warning(
                f"The environment {cause}\nThat episode counts as failed, and so will others like it."
            )

    def _fatal_error(self, worker: WorkerHandle, reply: Failed | WorkerLost) -> RunError:
        cause = reply.cause if isinstance(reply, Failed) else f"{reply}."
        if not worker.ready:
            return RunError(
                f"Another worker could not make {self._task.name}: {cause}\n"
                "If only one copy of it can run, set compute.workers = 1 and compute.chunk = 1."
            )
        # An exception in a robot's batched code cannot be attributed to one episode.
        avoidable = self._task.on_error == "stop" and not (
            isinstance(reply, Failed) and (self.description.threaded or not reply.tolerable)
        )
        if avoidable:
            cause += '\nFix it, or set task.on_error = "rank-last" to count such episodes as failed.'
        return RunError(f"The environment {cause}")
