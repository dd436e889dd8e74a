"""A child process that exchanges messages with its parent, leaves signals to it, and never outlives it."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pkgutil import resolve_name

from covey.system.signals import SIGNALS

POLL_SECONDS = 0.05
GRACE_SECONDS = 1.0  # how long a process gets to exit


class Child:
    def __init__(
        self,
        main: str,
        directory: Path,
        variables: Mapping[str, str],
        descriptors: Sequence[int] = (),
        log: int | None = None,
    ) -> None:
        """Start a process that calls `main(connection, *descriptors)`, where `main` is an import path.

        The child's output goes to the file descriptor `log`, or else to stderr.
        """
        self.connection, child_end = Pipe()
        parent_pipe, self._parent_pipe = os.pipe()
        passed = (parent_pipe, child_end.fileno(), *descriptors)
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        # multiprocessing.Process would run the user's script again unless it has a __main__ guard.
        with child_end:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    f"from {__name__} import enter; enter()",
                    main,
                    *map(str, passed),
                ],
                pass_fds=passed,
                stdin=subprocess.DEVNULL,
                stdout=log or 2,  # stdout is for results
                stderr=log,
                cwd=directory,
                env={**os.environ, **variables, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        os.close(parent_pipe)

    def kill(self) -> None:
        """Kill the child and any process that it started."""
        self.connection.close()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._parent_pipe)

    def death(self) -> str:
        """Describe how the child ended, for an error message."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        code = self.process.returncode or 0
        return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"


def enter() -> None:
    # A scheduler signals every process of a job. The child ignores that, or the parent would see a crash.
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
    main, (parent_pipe, connection, *others) = sys.argv[1], map(int, sys.argv[2:])
    del sys.argv[1:]
    for descriptor in (parent_pipe, connection, *others):
        os.set_inheritable(descriptor, False)
    _die_with_parent(parent_pipe)
    with suppress(EOFError, ConnectionError):  # the parent has finished
        resolve_name(main)(Connection(connection), *others)


def _die_with_parent(parent_pipe: int) -> None:
    """Kill this process and its descendants when the parent dies, which closes `parent_pipe`."""

    def watch() -> None:
        os.read(parent_pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # Linux can send the signal itself, even while hung C code holds the GIL
        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)
