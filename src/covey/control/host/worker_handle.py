"""The parent's side of one worker: starting it, watching its heartbeat, and ending it."""

import pickle
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from covey.control.envs.batched import WHOLE_BATCH
from covey.control.envs.registry import EnvSource
from covey.control.host import messages
from covey.control.host.worker import HEARTBEAT_BYTES, SharedHeartbeat
from covey.errors import UsageError
from covey.objects import held
from covey.system import signals
from covey.system.child_process import GRACE_SECONDS, POLL_SECONDS, Child

# The least time allowed for importing and making an environment, whatever task.timeout is.
START_SECONDS = 20.0
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_FIXED_HASH_SEED = {"PYTHONHASHSEED": "0"}  # or the order of a set of strings would differ between workers


class WorkerLost(Exception):
    """A worker died or hung. The message completes a sentence that starts "The environment"."""


class WorkerHandle:
    def __init__(self, source: EnvSource, size: int, threads: int, directory: Path, timeout: float) -> None:
        self.threads, self.timeout = threads, timeout
        self.ready = False
        objects = held.packed([source.name, *(wrapper.name for wrapper in source.wrappers)])
        try:
            setup = cloudpickle.dumps((source, size, threads, objects))
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"{source.name} cannot be sent to a worker process: {error}. Put its class in a file, and "
                "name it as file.py:Name."
            ) from None
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(HEARTBEAT_BYTES))
            self._heartbeat = SharedHeartbeat(file.fileno())
            variables = _ONE_THREAD | _FIXED_HASH_SEED
            self._child = Child("covey.control.host.worker:serve", directory, variables, [file.fileno()])
        self.connection, self._process = self._child.connection, self._child.process
        self._beats, self._silent_seconds, self._checked = 0, 0.0, time.monotonic()
        self.send([str(directory), str(Path.cwd())])
        with suppress(ConnectionError):
            self.connection.send_bytes(setup)

    @property
    def env_id(self) -> int:
        """The id of the environment that was called last, or WHOLE_BATCH."""
        return self._heartbeat.cells[1] if self._heartbeat.cells[0] != self._idle_beats else WHOLE_BATCH

    def send(self, message: Any) -> None:
        self._idle_beats, self._silent_seconds = self._heartbeat.cells[0], 0.0
        with suppress(ConnectionError):  # `receive` reports the death
            messages.send(self.connection, message)

    def receive(self, readable: bool) -> Any | None:
        """Return the worker's reply, or None while the worker is still busy."""
        if readable:
            with suppress(EOFError, OSError):
                return messages.receive(self.connection)
            raise WorkerLost(self._death())
        now, beats = time.monotonic(), self._heartbeat.cells[0]
        # The wait is capped, so that time during which this process was suspended does not count against the
        # worker.
        waited, self._checked = min(now - self._checked, 2 * POLL_SECONDS), now
        self._silent_seconds, self._beats = (
            (self._silent_seconds + waited if beats == self._beats else 0.0),
            beats,
        )
        # Its children may keep the pipe open.
        if self._process.poll() is not None and not self.connection.poll():
            raise WorkerLost(self._death())
        patience = self.timeout if self.ready else max(self.timeout, START_SECONDS)
        if beats and self._silent_seconds > patience:
            raise WorkerLost(
                f"hung: one call took over {patience:g} s. If it is only slow, raise task.timeout"
            )
        return None

    def dismiss(self) -> None:
        """Ask the worker to close its environments and exit."""
        self.connection.close()

    def end(self, gently: bool = False) -> None:
        """End the worker.

        With `gently`, each environment may take as long to close as to step, unless a signal has arrived.
        """
        self.dismiss()
        beats, since = self._heartbeat.cells[0], time.monotonic()
        while gently and self._process.poll() is None:
            hurry = signals.pending()
            if beats != self._heartbeat.cells[0] and not hurry:
                beats, since = self._heartbeat.cells[0], time.monotonic()
            if time.monotonic() - since > (
                GRACE_SECONDS if hurry or self.env_id == WHOLE_BATCH else self.timeout
            ):
                break
            time.sleep(POLL_SECONDS / 10)
        self._child.kill()

    def _death(self) -> str:
        return f"killed its worker process ({self._child.death()})"
