"""A worker process: it opens the environment, then plays the jobs that it is sent.

Environments live only here, so one that hangs or crashes cannot take the run down with it.
"""

import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from covey import usercode
from covey.control import repeatability
from covey.control.envs import importing, randomness
from covey.control.envs.batched import WHOLE_BATCH, BatchedEnv, EnvInfo, EpisodeError, Heartbeat, IsJaxEnv
from covey.control.envs.model_files import model_files
from covey.control.envs.registry import EnvSource
from covey.control.host import messages
from covey.control.host.episodes import EpisodeJob, play
from covey.control.host.recording import record
from covey.control.host.reference_batch import ReferenceJob, sample
from covey.control.host.segments import Collect, Collected, collect
from covey.control.repeatability import Audit, Check, RecordedEpisode, Unrepeatable
from covey.control.rollout.types import Episodes

PULSE_BYTES = 16


class SharedHeartbeat:
    """A count of calls into the environment and the slot of the latest, in memory that both sides see."""

    def __init__(self, descriptor: int) -> None:
        self.cells = memoryview(mmap.mmap(descriptor, PULSE_BYTES)).cast("q")

    def beat(self, slot: int) -> None:
        cells = self.cells
        cells[0] += 1
        cells[1] = slot


@dataclass
class Ready:
    description: EnvInfo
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
class Checked:
    reference: RecordedEpisode | None = None
    files: Sequence[Path] = ()  # the user's files, with any that reset and step have imported or read
    drawn: bool = False  # whether importing them drew random numbers


@dataclass
class Failed:
    cause: str
    tolerable: bool = True  # whether task.on_error has a say


Request = EpisodeJob | ReferenceJob | Collect | Check | Audit
Reply = Played | Sampled | Collected | Checked | Failed


@randomness.redirected()
def serve(connection: Connection, pulse_file: int) -> None:
    pulse = SharedHeartbeat(pulse_file)
    try:
        sys.path[:0] = messages.receive(connection)
        source, size, threads = connection.recv()
        pulse.beat(WHOLE_BATCH)
        slots, files = source.open(size, threads, pulse.beat)
    except IsJaxEnv as elsewhere:
        messages.send(connection, elsewhere)
        return
    except Exception as error:
        messages.send(connection, Failed(usercode.describe(error)))
        return
    try:
        messages.send(connection, Ready(slots.description, files))
        while True:
            reply = _reply(source, slots, messages.receive(connection), pulse.beat)
            pulse.beat(WHOLE_BATCH)
            messages.send(connection, reply)
            del reply  # before the next takes as much memory
    finally:
        slots.close()
        pulse.beat(WHOLE_BATCH)


def _reply(source: EnvSource, slots: BatchedEnv, job: Request, pulse: Heartbeat) -> Reply:
    try:
        if isinstance(job, Collect):
            return collect(slots, job)
        if isinstance(job, ReferenceJob):
            return Sampled(sample(slots, job))
        if isinstance(job, Check):
            reference, files = _check(source, slots, job, pulse), usercode.imported_files()
            return Checked(reference, files + model_files(None, files, source.args), importing.drawn)
        if isinstance(job, Audit):
            repeatability.audit(slots, job)
            return Checked()
        return Played(*(play if job.record is None else record)(slots, job))
    except EpisodeError as error:
        return Failed(str(error), tolerable=not isinstance(error, Unrepeatable))
    except Exception as error:
        return Failed(f"raised {usercode.describe(error)}")


def _check(source: EnvSource, slots: BatchedEnv, job: Check, pulse: Heartbeat) -> RecordedEpisode:
    def emptied() -> BatchedEnv:
        slots.close()  # first, in case only one copy can run. The next reset makes another.
        return slots

    if slots.description.threaded:  # all of a robot's slots share one instance
        return repeatability.check(slots, job.slots, lambda: source.open(1, 1, pulse)[0])
    return repeatability.check(slots, job.slots, None if job.slots > 1 else emptied)
