"""Compares two LaTeX answers with `expressions`, in a child process that runs this module as a program.

math-verify's own timeout works only in a main thread, and a thread that computes 9^9^9 cannot be stopped.
"""

import atexit
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache

from covey.errors import RunError

# Names that are mathematics even without their backslash.
FUNCTIONS = r"(?<![\\A-Za-z{])(?:sqrt|pi|exp|ln|log|(?:arc)?(?:sin|cos|tan))(?![A-Za-z])"
_CPU_SECONDS = 3.0  # for one comparison; not wall time, or a busy machine would change a reward


@lru_cache(maxsize=4096)  # members often agree
def equal(expected: str, answer: str) -> bool:
    """Whether two expressions are equal. The result is False if one cannot be read or time runs out."""
    return _verifier(os.getpid()).ask(expected, answer)


class _Verifier:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, expected: str, answer: str) -> bool:
        with self._lock:
            verdict = b""
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                verdict = self._exchange([expected, answer])
            finally:
                if not verdict:  # out of time, or interrupted with an answer still to come
                    self._stop()
            return verdict == b"1"

    def _start(self) -> None:
        self._stop()
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(_CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # out of Ctrl-C's reach; it ends when its input does
        )
        # The second pair shows that math-verify still calls the functions that `expressions` replaces.
        if (self._exchange(["1/2", "0.5"]), self._exchange(["0.0000001", "0.0000002"])) != (b"1", b"0"):
            raise RunError(
                "math-verify does not work. Reinstall it: pip install --force-reinstall math-verify."
            )

    def _exchange(self, pair: list[str]) -> bytes:
        assert self._child and self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            os.write(self._child.stdin.fileno(), json.dumps(pair).encode() + b"\n")
        return os.read(self._child.stdout.fileno(), 1)

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with child:
                child.kill()


@cache
def _verifier(process: int) -> _Verifier:
    """Return this process's own verifier, so that a fork does not share its parent's pipes."""
    return _Verifier()


def _serve(seconds: float) -> None:
    from covey.llm.graders import expressions

    logging.disable()
    sys.stdout = sys.stderr
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the default action ends the process, even inside C code
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        same = expressions.equal(*json.loads(line))
        with suppress(BrokenPipeError):
            os.write(1, b"1" if same else b"0")


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
