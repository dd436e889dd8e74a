"""Trains a run in its own process, so that its crash or its memory use does not affect other runs."""

import signal
import sys
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

from covey.errors import RunError, UsageError, printable
from covey.objects import held
from covey.recipe.loading import Tables
from covey.recipe.validation import validate
from covey.run.launch import launch
from covey.system.child_process import POLL_SECONDS, Child

LOG = "train.log"
SAVING_SECONDS = 60.0


class RunHandle(Protocol):
    def outcome(self) -> str | None:
        """Return None while the run trains, then its error message, or "" on success.

        Once this has returned a string, it is not called again.
        """

    def interrupt(self) -> None: ...

    def close(self) -> None:
        """Wait, after `interrupt`, until the run has saved its checkpoint."""


class BackgroundRun:
    def __init__(self, tables: Tables, out: Path, directory: Path, variables: Mapping[str, str] = {}) -> None:
        objects = held.packed(tables)
        out.mkdir(exist_ok=True)
        sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # otherwise the first run takes most of a GPU
        with (out / LOG).open("ab") as log:
            self._child = Child(f"{__name__}:work", directory, {**sharing, **variables}, log=log.fileno())
        self._child.connection.send((tables, out, objects))

    @property
    def has_ended(self) -> bool:
        return self._child.process.returncode is not None

    def outcome(self) -> str | None:
        if not self._child.connection.poll():
            return None
        try:
            return str(self._child.connection.recv())
        except (EOFError, ConnectionError):
            return f"Its process ended with {self._child.death()}. See its {LOG}."
        finally:
            self._child.kill()

    def interrupt(self) -> None:
        self._child.process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        deadline = time.monotonic() + SAVING_SECONDS
        while self._child.process.poll() is None and time.monotonic() < deadline:
            self.interrupt()  # the child ignores signals that arrive while it starts
            time.sleep(POLL_SECONDS)
        self._child.kill()


def work(connection: Connection) -> None:
    tables, out, objects = connection.recv()
    held.receive(objects)
    try:
        launch(validate(tables), out, progress=True)
    except (UsageError, RunError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        connection.send(str(error))
    else:
        connection.send("")
