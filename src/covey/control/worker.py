"""A worker process: it opens the environment, then plays the jobs that it is sent.

Environments live only here, so one that hangs or crashes cannot take the run down with it.
"""

import mmap
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from covey import usercode
from covey.control.episodes import EpisodeError, Episodes, Job, play
from covey.control.recording import record
from covey.control.sampling import Sample, sample
from covey.control.segments import Collect, Collected, collect
from covey.control.slots import WHOLE_BATCH, Description, OnDevice, Slots

PULSE_BYTES = 16


class SharedPulse:
    """A count of calls into the environment and the slot of the latest, in memory that both sides see."""

    def __init__(self, descriptor: int) -> None:
        self.cells = memoryview(mmap.mmap(descriptor, PULSE_BYTES)).cast("q")

    def beat(self, slot: int) -> None:
        cells = self.cells
        cells[0] += 1
        cells[1] = slot


@dataclass
class Ready:
    description: Description
    files: list[Path]


@dataclass
class Played:
    episodes: Episodes
    tolerated: str | None


@dataclass
class Sampled:
    features: NDArray[Any]
    tolerated: None = None


@dataclass
class Failed:
    cause: str


def serve(connection: Connection, pulse_file: int) -> None:
    pulse = SharedPulse(pulse_file)
    try:
        directories = connection.recv()
        sys.path[:0] = directories
        source, size, threads = connection.recv()
        pulse.beat(WHOLE_BATCH)
        slots, files = source.open(size, threads, pulse.beat)
    except OnDevice as elsewhere:
        connection.send(elsewhere)
        return
    except Exception as error:
        connection.send(Failed(usercode.describe(error)))
        return
    try:
        connection.send(Ready(slots.description, files))
        while True:
            job = connection.recv()
            reply: Played | Sampled | Collected | Failed
            try:
                reply = _done(slots, job)
            except EpisodeError as error:
                reply = Failed(str(error))
            except Exception as error:
                reply = Failed(f"raised {usercode.describe(error)}")
            pulse.beat(WHOLE_BATCH)
            connection.send(reply)
    finally:
        slots.close()
        pulse.beat(WHOLE_BATCH)


def _done(slots: Slots, job: Job | Sample | Collect) -> Played | Sampled | Collected:
    if isinstance(job, Collect):
        return collect(slots, job)
    if isinstance(job, Sample):
        return Sampled(sample(slots, job))
    return Played(*(play if job.record is None else record)(slots, job))
