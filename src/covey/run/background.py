"""A run in a process of its own, so that its crash or its memory is nobody else's."""

import signal
import sys
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

from covey.errors import RunError, UsageError, printable
from covey.recipe.loading import Tables
from covey.recipe.validation import validate
from covey.run.launch import launch
from covey.system.child_process import POLL_SECONDS, Child

LOG = "train.log"
SAVING_SECONDS = 60.0


class RunHandle(Protocol):
    def outcome(self) -> str | None:
        """None while it runs. Then why it failed, or "" if it did not. It is not asked again."""

    def interrupt(self) -> None: ...

    def close(self) -> None:
        """After `interrupt`, wait until it has saved."""


class BackgroundRun:
    def __init__(self, tables: Tables, out: Path, directory: Path, variables: Mapping[str, str] = {}) -> None:
        out.mkdir(exist_ok=True)
        sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # or the first run would take most of a GPU
        with (out / LOG).open("ab") as log:
            self._child = Child(f"{__name__}:work", directory, {**sharing, **variables}, log=log.fileno())
        self._child.connection.send((tables, out))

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
            self.interrupt()  # it ignores those that come while it starts
            time.sleep(POLL_SECONDS)
        self._child.kill()


def work(connection: Connection) -> None:
    tables, out = connection.recv()
    try:
        launch(validate(tables), out, progress=True)
    except (UsageError, RunError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        connection.send(str(error))
    else:
        connection.send("")
