"""The Ray workers of a run: starting them, assigning jobs, and replacing workers that are lost."""

import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from covey.cluster.connection import HeadLost, cause_of, check_head
from covey.cluster.jobs import AnswerT, Job
from covey.cluster.replica import Drifted, Replica, ReplicaInfo
from covey.cluster.resources import Resources
from covey.cluster.transfer import Listing
from covey.cluster.update_log import UpdateLog
from covey.errors import RunError, UsageError
from covey.objects import held
from covey.recipe.loading import Tables
from covey.recipe.settings import ComputeSettings
from covey.system import signals, timing
from covey.system.child_process import POLL_SECONDS

_TRIES = 3  # attempts at a job, or at starting a worker
_CHECK_SECONDS = 1.0
_STRAGGLER_SECONDS = 30.0  # once one worker is ready, the first step waits this long for another
_CLOSE_SECONDS = 5.0
_DOWNLOAD_FACTOR = 10  # a worker with a GPU may first have to fetch a large model

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Worker:
    actor: Any
    name: str = ""  # empty until Ray has scheduled the actor
    updates: int | None = None  # how many its replica has been sent; None if it has no replica
    ready: bool = False
    job: int | None = None
    asked: float | None = None  # the time of the call that it has yet to answer


class RayWorkerPool:
    def __init__(
        self,
        tables: Tables,
        compute: ComputeSettings,
        resources: Resources,
        listing: Listing,
        update_log: UpdateLog,
        max_workers: int,
    ) -> None:
        """Each worker builds its replica from `tables`. Workers beyond `max_workers` would have no job."""
        self._tables, self._compute, self._resources, self._listing = tables, compute, resources, listing
        self._update_log, self._max_workers = update_log, max_workers
        self._contents = listing.read()  # now, because the user may edit the files during the run
        self._objects = ray.put(held.packed(tables))
        self._actors = ray.remote(num_cpus=resources.cores, num_gpus=int(resources.gpu))(Replica)
        self._workers: set[_Worker] = set()
        self._free: deque[_Worker] = deque()
        self._answers: SimpleQueue[tuple[_Worker, Future[bytes]]] = SimpleQueue()
        self._jobs: list[bytes] = []
        self._waiting: deque[int] = deque()
        self._done: dict[int, Any] = {}
        self._losses: Counter[int | None] = Counter()  # by job; None for workers that never became ready
        self._warned: set[str] = set()
        self._started = False
        self._checked = self._start_after = 0.0
        self._last_seen = time.monotonic()  # when a worker was last seen
        self.ready = 0  # workers that can take a job
        self.bytes = 0  # the size of all jobs, updates and answers so far

    def start(self) -> None:
        """Wait for the workers that there is room for now. Others join when they can."""
        expected = max(min(self._wanted(), self._resources.room(ray.available_resources())), 1)
        ready, since = 0, time.monotonic()
        while self.ready < expected and not (ready and time.monotonic() - since > _STRAGGLER_SECONDS):
            self._poll()
            if self.ready != ready:
                ready, since = self.ready, time.monotonic()
        self._started = True

    def run(self, jobs: Sequence[Job[AnswerT]]) -> list[AnswerT]:
        """Return the answers in the order of the jobs."""
        answers = dict(self.as_completed(jobs))
        return [answers[number] for number in range(len(jobs))]

    def as_completed(self, jobs: Sequence[Job[AnswerT]]) -> Iterator[tuple[int, AnswerT]]:
        """Yield each job's number and answer as it arrives. The caller must take them all."""
        self._jobs, self._waiting, self._done = [*map(pickle.dumps, jobs)], deque(range(len(jobs))), {}
        self._losses, self._last_seen = Counter({None: self._losses[None]}), time.monotonic()
        for _ in jobs:
            with timing.part("Ray workers"):
                self._dispatch()
                while not self._done:
                    self._poll()
                    self._dispatch()
            yield self._done.popitem()

    def record_update(self) -> None:
        """Log the update that the driver's trainer has made. Each worker receives it with its next job."""
        sent = (worker.updates for worker in self._workers if worker.updates is not None)
        self._update_log.record(min(sent, default=self._update_log.updates))

    def close(self) -> None:
        try:
            check_head()
        except HeadLost:
            return
        idle = [worker.actor.close.remote() for worker in self._workers if worker.asked is None]
        ray.wait(idle, num_returns=len(idle), timeout=_CLOSE_SECONDS)
        while self._workers:
            ray.kill(self._workers.pop().actor)

    @cached_property
    def _files(self) -> "ray.ObjectRef[dict[str, bytes]]":
        return ray.put(self._contents)

    def _wanted(self) -> int:
        return min(self._compute.workers or self._resources.capacity(), self._max_workers)

    def _dispatch(self) -> None:
        while self._waiting and self._free:
            self._assign(self._free.popleft(), self._waiting.popleft())

    def _poll(self) -> None:
        """Wait a moment for one answer, and act on it."""
        signals.check()
        if time.monotonic() - self._checked > _CHECK_SECONDS and self._answers.empty():
            self._check_workers()
        with suppress(Empty):
            worker, future = self._answers.get(timeout=POLL_SECONDS)
            if worker in self._workers:
                self._receive(worker, future)

    def _check_workers(self) -> None:
        check_head()
        now = self._checked = time.monotonic()
        timeout = self._compute.timeout
        for worker in [x for x in self._workers if x.name and x.asked]:
            factor = 1 if worker.ready or not self._resources.gpu else _DOWNLOAD_FACTOR
            if worker.asked and now - worker.asked > factor * timeout:
                times = f"{factor} times " * (factor > 1)
                self._lose(worker, f"It gave no answer in {times}compute.timeout = {timeout:g} s.")
        for _ in range(self._wanted() - len(self._workers) if now >= self._start_after else 0):
            self._workers.add(worker := _Worker(self._actors.remote(self._resources.variables)))
            self._ask(worker, worker.actor.greet.remote(self._listing))
        if any(worker.updates is not None for worker in self._workers):
            self._last_seen = now
        elif now - self._last_seen > timeout:
            raise RunError(
                f"For compute.timeout = {timeout:g} s, the Ray cluster has had no room for a worker with "
                f"{self._resources}. `ray status` shows what is in use; add a node, or end the other job."
            )
        elif now - self._last_seen > 10 * _CHECK_SECONDS:
            self._warn_once(f"Waiting for the Ray cluster to have room for a worker with {self._resources}.")

    def _ask(self, worker: _Worker, call: "ray.ObjectRef[bytes]") -> None:
        worker.asked = time.monotonic()
        # With ray.wait, the cost of each answer would grow with the number of workers.
        call.future().add_done_callback(lambda future: self._answers.put((worker, future)))

    def _assign(self, worker: _Worker, job: int | None, resync: bool = False) -> None:
        assert worker.updates is not None
        update_log, message = self._update_log, pickle.dumps(None) if job is None else self._jobs[job]
        resync = resync or update_log.is_stale(worker.updates)
        updates = [] if resync else update_log.since(worker.updates)
        worker.job, worker.updates = job, update_log.updates
        self.bytes += len(message) + sum(map(len, updates))
        missed = update_log.snapshot() if resync else updates
        self._ask(worker, worker.actor.work.remote(missed, update_log.checksum, message))

    def _receive(self, worker: _Worker, future: Future[bytes]) -> None:
        worker.asked = None
        try:
            answer, notes = pickle.loads(message := future.result())
        except RayError as error:
            if not isinstance(error, RayTaskError):
                self._lose(worker, cause_of(error))
                return
            answer, notes, message = RunError(f"{type(error.cause).__name__}: {error.cause}"), [], b""
        self.bytes += len(message)
        for note in notes:
            self._warn_once(note)
        if isinstance(answer, ReplicaInfo):
            self._open_replica(worker, answer)
        elif isinstance(answer, Exception) and not worker.ready:
            self._reject(worker, str(answer))
        elif isinstance(answer, Exception):
            raise answer
        elif isinstance(answer, Drifted):
            self._warn_once(
                f"The Ray worker on {worker.name} had drifted from the driver, and is sent the weights "
                "again. If their hardware or versions differ, that happens at every step, and costs time."
            )
            self._assign(worker, worker.job, resync=True)
        else:
            self._release(worker, answer)

    def _open_replica(self, worker: _Worker, info: ReplicaInfo) -> None:
        worker.name = info.name
        if info.version != version("covey"):
            self._reject(worker, f"It has Covey {info.version}, and the driver has {version('covey')}.")
            return
        files, worker.updates = None if info.has_files else self._files, self._update_log.updates
        snapshot = self._update_log.snapshot()
        self._ask(
            worker, worker.actor.open.remote(self._tables, self._listing, files, self._objects, snapshot)
        )

    def _release(self, worker: _Worker, answer: object) -> None:
        assert worker.updates is not None
        if worker.job is not None:
            self._done[worker.job], worker.job = answer, None
        elif self._update_log.updates - worker.updates > 1:  # a newcomer catches up while the others go on
            self._assign(worker, None)
            return
        if not worker.ready:
            worker.ready, self.ready, self._losses[None] = True, self.ready + 1, 0
        self._free.append(worker)

    def _reject(self, worker: _Worker, cause: str) -> None:
        """Leave the worker idle but alive, because Ray would schedule its replacement on the same node."""
        worker.updates = None
        message = (
            f"The Ray worker on {worker.name} cannot start. {cause}\nEvery node needs the driver's packages, "
            "and any model folder or other file that the task opens by itself, at the same path."
        )
        if not (self._started and self.ready):
            raise (RunError if self._started else UsageError)(message)
        log.warning(f"{message} The run goes on without it.")

    def _lose(self, worker: _Worker, cause: str) -> None:
        check_head()
        self._workers.remove(worker)
        ray.kill(worker.actor)
        self.ready -= worker.ready
        if worker.job is not None or not worker.ready:  # otherwise neither a job nor start-up is to blame
            self._losses[worker.job] += 1
        if worker.job is not None:
            self._waiting.appendleft(worker.job)
            while self._free:  # idle workers may have been on the same node, so each must answer first
                self._assign(self._free.popleft(), None)
        if self._losses[worker.job] >= _TRIES:
            if worker.job is not None:
                raise RunError(
                    f"{_TRIES} Ray workers in turn were lost on the same episodes. The last: {cause}\n"
                    "Check the task and the nodes' memory; if the episodes are only slow, raise "
                    "compute.timeout."
                )
            if not (self._started and self.ready):
                raise (RunError if self._started else UsageError)(
                    f"Ray workers keep failing as they start. The last: {cause}\n"
                    "Every node needs Covey, the driver's packages, and memory for the model."
                )
            self._start_after = time.monotonic() + _STRAGGLER_SECONDS
        if worker.ready:
            log.warning(f"The Ray worker on {worker.name} is lost, and others take its members. {cause}")
        elif self._started:
            self._warn_once(f"A Ray worker failed as it started. {cause}")

    def _warn_once(self, note: str) -> None:
        if note not in self._warned:
            self._warned.add(note)
            log.warning(note)
