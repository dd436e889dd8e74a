"""Ctrl-C, SIGTERM and a hang-up, held back until the work reaches a point where it can be dropped cleanly."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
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


@contextmanager
def held() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only the main one may set handlers
        yield
        return
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in SIGNALS if not (nohup and number == signal.SIGHUP)]
    previous = [signal.signal(number, _receive) for number in numbers]
    try:
        yield
        check()
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()
