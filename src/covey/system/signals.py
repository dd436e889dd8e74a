"""Defers stop signals until the work reaches a point where it can stop cleanly."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Slurm, LSF, Grid Engine and a CPU limit send these to announce that a job is about to be killed.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNINGS)
_received: list[int] = []
_immediate: list[int] = []  # the threads that are in `immediate`

# This is set when a signal abandons work that cannot be stopped, which a normal exit would wait for.
left_running = threading.Event()


def pending() -> bool:
    return bool(_received)


def check() -> None:
    """Raise the deferred signal, if there is one. Long work calls this often, before it changes any state."""
    if _received:
        raise KeyboardInterrupt if _received[0] == signal.SIGINT else SystemExit(128 + _received[0])


def _receive(number: int, _: object) -> None:
    _received.append(number)
    if threading.get_ident() in _immediate:
        check()


@contextmanager
def immediate() -> Iterator[None]:
    """Raise signals at once inside this block.

    Use it around work that changes no state and cannot call `check`, such as a download or the user's code.
    """
    _immediate.append(threading.get_ident())
    try:
        check()
        yield
    finally:
        _immediate.remove(threading.get_ident())


@contextmanager
def kept() -> Iterator[None]:
    """Restore the signal handlers after this block, for a library that installs its own."""
    previous = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler or signal.SIG_DFL)


def exit_on(number: int, _: object) -> None:
    """Exit at once. This is the handler while there is nothing to save."""
    sys.exit(128 + number)


def _already_handled(number: int) -> bool:
    """Return whether nohup ignores this signal, or the calling program handles this scheduler warning."""
    if number in WARNINGS:
        return signal.getsignal(number) not in (signal.SIG_DFL, exit_on, _receive)
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN


@contextmanager
def held() -> Iterator[None]:
    """Defer signals inside this block, until `check` is called or the block ends."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
        yield
        return
    numbers = [number for number in SIGNALS if not _already_handled(number)]
    previous = [signal.signal(number, _receive) for number in numbers]
    try:
        yield
        check()
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()
