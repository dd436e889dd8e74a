"""Runs a task's code in this process, where that code may raise, hang or print."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from covey import usercode
from covey.errors import UsageError
from covey.system import signals


class TaskFailed(Exception):
    """The task's code raised or hung. The message is the user's traceback, and `summary` its last line."""

    def __init__(self, frames: str, summary: str) -> None:
        super().__init__(frames + summary)
        self.summary = summary


class _Hung(BaseException):
    """The task timed out. This is not an `Exception`, because the task might catch those."""


def _alarm(*_: object) -> None:
    raise _Hung


@dataclass(frozen=True)
class Guard:
    """A context for the task's code, which turns an exception or a timeout into `TaskFailed`."""

    directory: Path
    timeout: float | None

    @contextmanager
    def __call__(self, episodes: int = 1) -> Iterator[None]:
        """Code that grades several episodes at once gets the timeout once for each of them."""
        timer = self._timed(episodes)
        try:
            with self.surroundings(), timer, signals.immediate():
                yield
        except UsageError:
            raise
        except _Hung as error:
            each = f" for each of {episodes} replies" if episodes > 1 else ""
            raise TaskFailed(
                _frames(error), f"It took over task.timeout = {self.timeout:g} s{each}."
            ) from None
        except (Exception, SystemExit) as error:
            signals.check()  # a SIGTERM is not the task's own exit
            summary = "".join(traceback.format_exception_only(error)).strip()[:2000]
            raise TaskFailed(_frames(error), summary) from None

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """Set only the directory and stdout, for the task's code in other threads."""
        with chdir(self.directory), redirect_stdout(sys.stderr):
            yield

    @contextmanager
    def _timed(self, episodes: int) -> Iterator[None]:
        if self.timeout is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGALRM, _alarm)
        timer = signal.setitimer(signal.ITIMER_REAL, min(self.timeout * episodes, 1e8))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)


def _frames(error: BaseException) -> str:
    """Format the traceback from the point where it enters the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    first = next((i for i, frame in enumerate(frames) if usercode.is_users_code(frame.filename)), None)
    if first is None:
        return ""
    shown = [frame for frame in frames[first:] if frame.filename != __file__]
    return "Traceback (most recent call last):\n" + "".join(traceback.format_list(shown[-20:]))
