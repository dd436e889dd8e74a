"""A Ray worker: a copy of the task and the trainer, which repeats the driver's updates."""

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
from typing import NamedTuple

from covey.cluster.jobs import Job, RemoteTask, RemoteTrainer, distributable
from covey.cluster.transfer import Listing, Snapshot, relocated
from covey.errors import RunError, UsageError
from covey.objects import held
from covey.recipe.loading import Tables
from covey.recipe.validation import validate
from covey.run.assembly import assembled


class ReplicaInfo(NamedTuple):
    name: str
    version: str
    has_files: bool


class Drifted:
    """The answer of a replica that is no longer equal to the driver's."""


class Replica:
    """The Ray actor. Each call returns a pickle of its answer or error, and of the messages it logged."""

    _task: RemoteTask
    _trainer: RemoteTrainer

    def __init__(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._stack, self._notes = ExitStack(), BufferingHandler(1000)
        logging.getLogger("covey").addHandler(self._notes)

    def greet(self, listing: Listing) -> bytes:
        name = f"{socket.gethostname()} (process {os.getpid()})"
        return self._answer(lambda: ReplicaInfo(name, version("covey"), listing.is_here()))

    def open(
        self,
        tables: Tables,
        listing: Listing,
        files: dict[str, bytes] | None,
        objects: held.Packed,
        start: Snapshot,
    ) -> bytes:
        def assemble() -> None:
            held.receive(objects)
            root = ""
            if files is not None:
                root = os.path.realpath(self._stack.enter_context(tempfile.TemporaryDirectory()))
                listing.write(files, root)
            sys.path += [root + entry for entry in listing.imports]
            os.chdir(directory := Path(root + listing.directory))
            recipe = validate(relocated(tables, listing.paths(tables["task"]), root))
            parts = assembled(recipe, directory, start.model(), start.state)
            self._task, self._trainer = distributable(self._stack.enter_context(parts))
            self._notes.flush()  # the driver has logged the same messages

        return self._answer(assemble)

    def work(self, missed: list[bytes] | Snapshot, checksum: int | None, job: bytes) -> bytes:
        return self._answer(lambda: self._work(missed, checksum, pickle.loads(job)))

    def close(self) -> None:
        self._stack.close()

    def _work(self, missed: list[bytes] | Snapshot, checksum: int | None, job: Job[object] | None) -> object:
        trainer = self._trainer
        if isinstance(missed, Snapshot):
            trainer.load_model(missed.model())
            trainer.restore(missed.state)
        elif missed:
            for update in missed:
                trainer.update(pickle.loads(update))
            if checksum is not None and trainer.checksum() != checksum:
                return Drifted()
        return None if job is None else job.run(self._task, trainer)

    def _answer(self, work: Callable[[], object]) -> bytes:
        try:
            answer = work()
        except (UsageError, RunError) as error:
            answer = error
        notes = [record.getMessage() for record in self._notes.buffer]
        self._notes.flush()
        return pickle.dumps((answer, notes))
