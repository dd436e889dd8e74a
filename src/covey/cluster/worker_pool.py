"""The Ray workers of a run: hiring them, handing out jobs, and making up for those that are lost."""

import logging
import pickle
import time
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from covey.cluster.connection import HeadLost, check_head, gist
from covey.cluster.replica import Drifted, Replica, ReplicaInfo, ReplicaJob
from covey.cluster.resources import Resources
from covey.cluster.transfer import Listing
from covey.cluster.update_log import UpdateLog
from covey.errors import RunError, UsageError
from covey.recipe.loading import Tables
from covey.recipe.settings import ComputeSettings
from covey.system import signals, timing
from covey.system.child_process import POLL_SECONDS

_TRIES = 3  # of a job, or of starting a worker
_REVIEW_SECONDS = 1.0
_STRAGGLER_SECONDS = 30.0  # for which the first step waits, once some worker is ready
_CLOSE_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Worker:
    actor: Any
    name: str = ""  # once Ray has found it a place
    updates: int | None = None  # that its replica has been sent; None without one
    ready: bool = False
    job: int | None = None
    asked: float | None = None  # when, if it owes an answer


class RayWorkerPool:
    def __init__(
        self,
        tables: Tables,
        compute: ComputeSettings,
        needs: Resources,
        listing: Listing,
        ledger: UpdateLog,
        most: int,
    ) -> None:
        """Each worker follows `tables`. No more than `most` are of any use."""
        self._tables, self._compute, self._needs, self._listing = tables, compute, needs, listing
        self._ledger, self._most = ledger, most
        self._contents = listing.read()  # now, since they may be edited while the run goes on
        self._actors = ray.remote(num_cpus=needs.cores, num_gpus=int(needs.gpu))(Replica)
        self._workers: set[_Worker] = set()
        self._free: deque[_Worker] = deque()
        self._answers: SimpleQueue[tuple[_Worker, Future[bytes]]] = SimpleQueue()
        self._jobs: list[bytes] = []
        self._waiting: deque[int] = deque()
        self._done: dict[int, Any] = {}
        self._losses: Counter[int | None] = Counter()  # by job; None for workers that never became ready
        self._said: set[str] = set()
        self._started = False
        self._reviewed = self._hire_after = 0.0
        self._manned = time.monotonic()  # when a worker was last seen
        self.ready = 0  # workers that can take a job
        self.bytes = 0  # of all jobs, news and answers

    def start(self) -> None:
        """Wait for the workers that there is room for now. Others join when they can."""
        expected = max(min(self._wanted(), self._needs.room(ray.available_resources())), 1)
        ready, since = 0, time.monotonic()
        while self.ready < expected and not (ready and time.monotonic() - since > _STRAGGLER_SECONDS):
            self._attend()
            if self.ready != ready:
                ready, since = self.ready, time.monotonic()
        self._started = True

    @timing.part("Ray workers")
    def run(self, jobs: list[ReplicaJob]) -> list[Any]:
        self._jobs, self._waiting, self._done = [*map(pickle.dumps, jobs)], deque(range(len(jobs))), {}
        self._losses, self._manned = Counter({None: self._losses[None]}), time.monotonic()
        while len(self._done) < len(jobs):
            while self._waiting and self._free:
                self._assign(self._free.popleft(), self._waiting.popleft())
            self._attend()
        return [self._done.pop(number) for number in range(len(jobs))]

    def announce(self) -> None:
        """The driver's trainer has made an update. Each worker hears of it with its next job."""
        told = (worker.updates for worker in self._workers if worker.updates is not None)
        self._ledger.record(min(told, default=self._ledger.updates))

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
    def _files(self) -> Any:
        return ray.put(self._contents)

    def _wanted(self) -> int:
        return min(self._compute.workers or self._needs.places(), self._most)

    def _attend(self) -> None:
        """Wait a moment for one answer, and act on it."""
        signals.check()
        if time.monotonic() - self._reviewed > _REVIEW_SECONDS and self._answers.empty():
            self._review()
        with suppress(Empty):
            worker, future = self._answers.get(timeout=POLL_SECONDS)
            if worker in self._workers:
                self._receive(worker, future)

    def _review(self) -> None:
        check_head()
        now = self._reviewed = time.monotonic()
        patience = self._compute.timeout
        for worker in [x for x in self._workers if x.name and x.asked and now - x.asked > patience]:
            self._lose(worker, f"It gave no answer in compute.timeout = {patience:g} s.")
        for _ in range(self._wanted() - len(self._workers) if now >= self._hire_after else 0):
            self._workers.add(worker := _Worker(self._actors.remote(self._needs.variables)))
            self._ask(worker, worker.actor.greet.remote(self._listing))
        if any(worker.updates is not None for worker in self._workers):
            self._manned = now
        elif now - self._manned > patience:
            raise RunError(
                f"For compute.timeout = {patience:g} s, the Ray cluster has had no room for a worker with "
                f"{self._needs}. `ray status` shows what is in use; add a node, or end the other job."
            )
        elif now - self._manned > 10 * _REVIEW_SECONDS:
            self._say(f"Waiting for the Ray cluster to have room for a worker with {self._needs}.")

    def _ask(self, worker: _Worker, call: Any) -> None:
        worker.asked = time.monotonic()
        # Not ray.wait, whose cost for each answer grows with the number of workers.
        call.future().add_done_callback(lambda future: self._answers.put((worker, future)))

    def _assign(self, worker: _Worker, job: int | None, resync: bool = False) -> None:
        assert worker.updates is not None
        ledger, message = self._ledger, pickle.dumps(None) if job is None else self._jobs[job]
        news = [] if resync else ledger.since(worker.updates)
        worker.job, worker.updates = job, ledger.updates
        self.bytes += len(message) + sum(map(len, news))
        self._ask(
            worker, worker.actor.work.remote(ledger.snapshot() if resync else news, ledger.checksum, message)
        )

    def _receive(self, worker: _Worker, future: Future[bytes]) -> None:
        worker.asked = None
        try:
            answer, notes = pickle.loads(message := future.result())
        except RayError as error:
            if not isinstance(error, RayTaskError):
                self._lose(worker, gist(error))
                return
            answer, notes, message = RunError(f"{type(error.cause).__name__}: {error.cause}"), [], b""
        self.bytes += len(message)
        for note in notes:
            self._say(note)
        if isinstance(answer, ReplicaInfo):
            self._welcome(worker, answer)
        elif isinstance(answer, Exception) and not worker.ready:
            self._reject(worker, str(answer))
        elif isinstance(answer, Exception):
            raise answer
        elif isinstance(answer, Drifted):
            self._say(
                f"The Ray worker on {worker.name} had drifted from the driver, and is sent the weights "
                "again. If their hardware or versions differ, that happens at every step, and costs time."
            )
            self._assign(worker, worker.job, resync=True)
        else:
            self._release(worker, answer)

    def _welcome(self, worker: _Worker, greeting: ReplicaInfo) -> None:
        worker.name = greeting.name
        if greeting.version != version("covey"):
            self._reject(worker, f"It has Covey {greeting.version}, and the driver has {version('covey')}.")
            return
        files, worker.updates = None if greeting.has_files else self._files, self._ledger.updates
        self._ask(
            worker, worker.actor.open.remote(self._tables, self._listing, files, self._ledger.snapshot())
        )

    def _release(self, worker: _Worker, answer: Any) -> None:
        assert worker.updates is not None
        if worker.job is not None:
            self._done[worker.job], worker.job = answer, None
        elif self._ledger.updates - worker.updates > 1:  # a newcomer catches up while the others go on
            self._assign(worker, None)
            return
        if not worker.ready:
            worker.ready, self.ready, self._losses[None] = True, self.ready + 1, 0
        self._free.append(worker)

    def _reject(self, worker: _Worker, cause: str) -> None:
        """It stays, idle: the next one would be given the same place."""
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
        if worker.job is not None or not worker.ready:  # else neither a job nor its start is to blame
            self._losses[worker.job] += 1
        if worker.job is not None:
            self._waiting.appendleft(worker.job)
            while self._free:  # they may have gone with the same node, so each must answer first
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
            self._hire_after = time.monotonic() + _STRAGGLER_SECONDS
        if worker.ready:
            log.warning(f"The Ray worker on {worker.name} is lost, and others take its members. {cause}")
        elif self._started:
            self._say(f"A Ray worker failed as it started. {cause}")

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            log.warning(note)
