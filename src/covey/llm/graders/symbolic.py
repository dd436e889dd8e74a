"""Compares two LaTeX answers with `expressions`, in a child process.

math-verify's own timeout works only in a main thread, and a thread that computes 9^9^9 cannot be stopped.
"""

import atexit
import logging
import os
import signal
import threading
from functools import cache, lru_cache
from multiprocessing.connection import Connection
from pathlib import Path

from covey.errors import RunError
from covey.system.child_process import Child

# Names that are mathematics even without their backslash.
FUNCTIONS = r"(?<![\\A-Za-z{])(?:sqrt|pi|exp|ln|log|(?:arc)?(?:sin|cos|tan))(?![A-Za-z])"
_CPU_SECONDS = 3.0  # for one comparison; not wall time, or a busy machine would change a reward


@lru_cache(maxsize=4096)  # members often agree
def equal(expected: str, answer: str) -> bool:
    """Whether two expressions are equal. The result is False if one cannot be read or time runs out."""
    return _verifier(os.getpid()).ask(expected, answer)


class _Verifier:
    def __init__(self) -> None:
        self._lock, self._owner = threading.Lock(), os.getpid()
        self._child: Child | None = None
        atexit.register(self._stop)

    def ask(self, expected: str, answer: str) -> bool:
        with self._lock:
            verdict = None
            try:
                if self._child is None or self._child.process.poll() is not None:
                    self._start()
                verdict = self._exchange(expected, answer)
            finally:
                if verdict is None:  # out of time, or interrupted with an answer still to come
                    self._stop()
            return bool(verdict)

    def _start(self) -> None:
        self._stop()
        self._child = Child(f"{__name__}:serve", Path(), {})
        # The second pair shows that math-verify still calls the functions that `expressions` replaces.
        if (self._exchange("1/2", "0.5"), self._exchange("0.0000001", "0.0000002")) != (True, False):
            raise RunError(
                "math-verify does not work. Reinstall it: pip install --force-reinstall math-verify."
            )

    def _exchange(self, expected: str, answer: str) -> bool | None:
        """Return the child's verdict, or None if the child has ended."""
        assert self._child
        try:
            self._child.connection.send((str(expected), str(answer), _CPU_SECONDS))
            return bool(self._child.connection.recv())
        except (EOFError, ConnectionError):
            return None

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child and os.getpid() == self._owner:  # a fork inherits the exit handler
            child.kill()


@cache
def _verifier(process: int) -> _Verifier:
    """Return this process's own verifier, so that a fork does not share its parent's pipes."""
    return _Verifier()


def serve(connection: Connection) -> None:
    from covey.llm.graders import expressions

    logging.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the default action ends the process, even inside C code
    while True:
        expected, answer, seconds = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        connection.send(expressions.equal(expected, answer))
