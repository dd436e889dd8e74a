"""Signals to stop, held back until the work reaches a point where it can be dropped cleanly."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# With these, Slurm, LSF, Grid Engine and a CPU limit announce that a job is about to be killed.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNINGS)
_received: list[int] = []
_immediate: list[int] = []  # the threads that are in `immediate`

# Set when a signal has abandoned work that cannot be stopped, and that an orderly exit would wait for.
left_running = threading.Event()


def pending() -> bool:
    return bool(_received)


def check() -> None:
    """Raise the signal that is being held, if any. Long work calls this often, before it changes state."""
    if _received:
        raise KeyboardInterrupt if _received[0] == signal.SIGINT else SystemExit(128 + _received[0])


def _receive(number: int, _: object) -> None:
    _received.append(number)
    if threading.get_ident() in _immediate:
        check()


@contextmanager
def immediate() -> Iterator[None]:
    """For work that changes no state and cannot call `check`, such as a download or the user's code."""
    _immediate.append(threading.get_ident())
    try:
        check()
        yield
    finally:
        _immediate.remove(threading.get_ident())


@contextmanager
def kept() -> Iterator[None]:
    """Around a library that installs signal handlers of its own."""
    previous = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler or signal.SIG_DFL)


def exit_on(number: int, _: object) -> None:
    """A handler for the times when there is nothing to save."""
    sys.exit(128 + number)


def _spoken_for(number: int) -> bool:
    """Whether nohup ignores a hang-up, or the calling program has its own use for a scheduler's warning."""
    if number in WARNINGS:
        return signal.getsignal(number) not in (signal.SIG_DFL, exit_on, _receive)
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN


@contextmanager
def held() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only the main one may set handlers
        yield
        return
    numbers = [number for number in SIGNALS if not _spoken_for(number)]
    previous = [signal.signal(number, _receive) for number in numbers]
    try:
        yield
        check()
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()
