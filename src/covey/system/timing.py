"""Measures where a run's time goes. The loop times its activities, and any code may time a part of one."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

_running: ContextVar[tuple["Stopwatch", str] | None] = ContextVar("stopwatch", default=None)


class Stopwatch:
    def __init__(self, seconds: Mapping[str, float]) -> None:
        self.seconds = defaultdict(float, seconds)  # "training" includes "training/episodes"

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started, outer = time.perf_counter(), _running.set((self, activity))
        try:
            yield
        finally:
            _running.reset(outer)
            self.seconds[activity] += time.perf_counter() - started


@contextmanager
def part(name: str) -> Iterator[None]:
    """Time a named part of a training step. Outside a training step, this does nothing."""
    running = _running.get()
    with running[0].timing(f"training/{name}") if running and running[1] == "training" else nullcontext():
        yield
