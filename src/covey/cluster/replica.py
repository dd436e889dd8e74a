"""A Ray worker: a copy of the task and the trainer, which follows the driver's updates."""

import logging
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from covey.cluster.transfer import Listing, Snapshot, relocated
from covey.errors import RunError, UsageError
from covey.recipe.loading import Tables
from covey.recipe.validation import validate
from covey.run.assembly import assembled
from covey.run.protocols import Distributable, DistributableTask


class ReplicaInfo(NamedTuple):
    name: str
    version: str
    has_files: bool


class ReplicaJob(NamedTuple):
    rows: range  # members, or else an evaluation's episodes
    evaluation: bool = False
    model: Snapshot | None = None  # to evaluate, if not the trainer's
    trial: Any = None  # of the probe for sigma
    group: Any = None  # episodes to grade together, in place of playing any


@runtime_checkable
class GradesGroups(Protocol):
    """A trainer whose rewards may compare episodes that different workers have played."""

    def graded(self, scores: list[Any], grade: Callable[[list[Any]], list[Any]]) -> Any:
        """The whole population's scores as one. It regroups them, and has `grade` grade the groups."""

    def grade(self, group: Any) -> Any: ...


class Drifted:
    """The answer of a replica that is no longer equal to the driver's."""


class Replica:
    """Each method returns a pickle of its answer, or of Covey's error, and of the notes made meanwhile."""

    _task: DistributableTask
    _trainer: Distributable

    def __init__(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._stack, self._notes = ExitStack(), BufferingHandler(1000)
        logging.getLogger("covey").addHandler(self._notes)

    def greet(self, listing: Listing) -> bytes:
        name = f"{socket.gethostname()} (process {os.getpid()})"
        return self._answer(lambda: ReplicaInfo(name, version("covey"), listing.is_here()))

    def open(
        self, tables: Tables, listing: Listing, files: dict[str, bytes] | None, start: Snapshot
    ) -> bytes:
        def assemble() -> None:
            root = ""
            if files is not None:
                root = os.path.realpath(self._stack.enter_context(tempfile.TemporaryDirectory()))
                listing.write(files, root)
            sys.path += [root + entry for entry in listing.imports]
            os.chdir(directory := Path(root + listing.directory))
            recipe = validate(relocated(tables, listing.paths(tables["task"]), root))
            parts = assembled(recipe, directory, start.model(), start.state)
            self._task, self._trainer = self._stack.enter_context(parts)
            self._notes.flush()  # the driver has made the same ones

        return self._answer(assemble)

    def work(self, missed: list[bytes] | Snapshot, checksum: int, job: bytes) -> bytes:
        return self._answer(lambda: self._work(missed, checksum, pickle.loads(job)))

    def close(self) -> None:
        self._stack.close()

    def _work(self, missed: list[bytes] | Snapshot, checksum: int, job: ReplicaJob | None) -> Any:
        trainer = self._trainer
        if isinstance(missed, Snapshot):
            trainer.load_model(missed.model())
            trainer.restore(missed.state)
        elif missed:
            for news in missed:
                trainer.replay_update(pickle.loads(news))
            if trainer.checksum() != checksum:
                return Drifted()
        if job and job.evaluation:
            return self._task.evaluate_shard(job.model.model() if job.model else trainer.model(), job.rows)
        if job and job.group is not None and isinstance(trainer, GradesGroups):
            return trainer.grade(job.group)
        return job and trainer.score(job.rows, job.trial)

    def _answer(self, work: Callable[[], Any]) -> bytes:
        try:
            answer = work()
        except (UsageError, RunError) as error:
            answer = error
        notes = [record.getMessage() for record in self._notes.buffer]
        self._notes.flush()
        return pickle.dumps((answer, notes))
