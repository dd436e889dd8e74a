"""Processes that evaluate a user's function. They import no JAX, so they start quickly."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from covey import usercode
from covey.errors import RunError, UsageError
from covey.evolution.bounds import Floats
from covey.evolution.values import values_at
from covey.objects.pickling import pickled
from covey.system import signals
from covey.system.child_process import POLL_SECONDS, Child

_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class _Raised(NamedTuple):
    """An exception in a worker. Its text travels too, since not every exception survives pickling."""

    pickle: bytes
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "_Raised":
        text = "".join(traceback.format_exception(error))
        with suppress(Exception):
            return cls(cloudpickle.dumps(error), text)
        return cls(b"", text)

    def exception(self, points: Floats) -> BaseException:
        where = f"In a worker, at {_spelt(points)}:\n{self.traceback}"
        with suppress(Exception):
            error: BaseException = cloudpickle.loads(self.pickle)
            if not isinstance(error, UsageError):
                error.add_note(where)
            return error
        return RunError(f"f raised an exception. {where}")


class Workers:
    def __init__(self, f: Callable[[Any], Any], batched: bool, count: int, variables: dict[str, str]) -> None:
        """Pickle `f`. The processes start when there is work for them, with `variables` set."""
        import loky  # imported late, so that the workers do not wait for it

        self._f, self._batched, self._count = pickled(f, "f"), batched, count
        threads = str(max(1, loky.cpu_count() // count))
        self._variables = {name: os.environ.get(name, threads) for name in _THREADS} | variables
        self._children: list[Child] = []
        self._busy: dict[Child, int] = {}  # each one's job

    def evaluate(self, jobs: Sequence[Floats]) -> Iterator[tuple[int, list[float]]]:
        """Yield the number and the values of each stack of points, as they finish."""
        self._start(min(self._count, len(jobs)))
        waiting = list(range(len(jobs)))[::-1]
        while waiting or self._busy:
            for child in self._children:
                if waiting and child not in self._busy:
                    self._busy[child] = job = waiting.pop()
                    with suppress(ConnectionError):  # `_reply` reports the death
                        child.connection.send(jobs[job])
            readable = wait([child.connection for child in self._busy], POLL_SECONDS)
            errors = []
            for child, job in list(self._busy.items()):
                # A process that the worker started may keep the pipe open after its death.
                if child.connection in readable or child.process.poll() is not None:
                    reply = _reply(child, jobs[job])
                    del self._busy[child]
                    if isinstance(reply, BaseException):
                        errors.append(reply)
                    else:
                        yield job, reply
            if errors:
                raise errors[0]

    def close(self) -> None:
        """End every worker. An idle one gets a moment to exit, so that it can flush its files."""
        with signals.held():
            for child in self._children:
                child.connection.close()
            for child in self._children:
                if child not in self._busy and not signals.pending():
                    child.death()
                child.kill()
            self._children.clear()

    def _start(self, count: int) -> None:
        known = len(self._children)
        with signals.held():  # or Ctrl-C could lose track of a process
            for _ in range(known, count):
                self._children.append(Child(f"{__name__}:serve", Path.cwd(), self._variables))
        for child in self._children[known:]:
            with suppress(ConnectionError):
                child.connection.send((sys.path, sys.argv, self._f, self._batched))


def _reply(child: Child, points: Floats) -> list[float] | BaseException:
    with suppress(EOFError, OSError):
        if child.connection.poll():
            reply: list[float] | _Raised = child.connection.recv()
            return reply.exception(points) if isinstance(reply, _Raised) else reply
    return RunError(
        f"A worker died ({child.death()}) while it evaluated {_spelt(points)}. f may have crashed or run out "
        "of memory. Call it there yourself to see, or use fewer workers."
    )


def _spelt(points: Floats) -> str:
    if len(points) > 1:
        return f"a batch of {len(points)} points"
    return f"x = {np.array2string(points[0], separator=', ', floatmode='unique', threshold=50)}"


def serve(connection: Connection) -> None:
    sys.path[:], sys.argv[:], data, batched = connection.recv()
    f = None
    while True:
        points = connection.recv()
        reply: list[float] | _Raised
        try:
            f = _loaded(data) if f is None else f
            reply = values_at(f, points, batched)
        except BaseException as error:
            reply = _Raised.of(error)
        connection.send(reply)


def _loaded(data: bytes) -> Any:
    try:
        return cloudpickle.loads(data)
    except Exception as error:
        raise UsageError(
            f"A worker cannot rebuild f: {usercode.describe(error)}\nEach module that f uses must be one "
            "that a new process can import. Put its folder on sys.path, or use workers=1."
        ) from None
