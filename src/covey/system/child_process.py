"""A child process that takes messages, leaves signals to its parent, and never outlives it."""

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
GRACE_SECONDS = 1.0  # for a process to exit


class Child:
    def __init__(
        self,
        main: str,
        directory: Path,
        variables: Mapping[str, str],
        descriptors: Sequence[int] = (),
        log: int | None = None,
    ) -> None:
        """It calls `main(connection, *descriptors)`. What it prints goes to `log`, or else to stderr."""
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        passed = (lifeline, theirs.fileno(), *descriptors)
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        # Not multiprocessing's processes, which would run the user's script again unless it guards its main.
        with theirs:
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
        os.close(lifeline)

    def kill(self) -> None:
        """With any process that it started."""
        self.connection.close()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._lifeline)

    def death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        code = self.process.returncode or 0
        return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"


def enter() -> None:
    # A scheduler signals every process of a job. The parent decides, and must not take that for a crash.
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
    main, (lifeline, connection, *others) = sys.argv[1], map(int, sys.argv[2:])
    del sys.argv[1:]
    for descriptor in (lifeline, connection, *others):
        os.set_inheritable(descriptor, False)
    _follow_parent(lifeline)
    with suppress(EOFError, ConnectionError):  # the parent has finished
        resolve_name(main)(Connection(connection), *others)


def _follow_parent(lifeline: int) -> None:
    """When the parent dies, and so closes this pipe, kill this process and any that it started."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # there the kernel can do it, even while C code that has hung holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
