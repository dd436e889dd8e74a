"""A worker process: it opens the environment, then plays the jobs that it is sent.

Environments live only here, so one that hangs or crashes cannot take the run down with it.
"""

import mmap
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from covey import usercode
from covey.control import repeatability
from covey.control.envs import importing, randomness
from covey.control.envs.arranged import arranged
from covey.control.envs.batched import WHOLE_BATCH, BatchedEnv, EnvInfo, EpisodeError, Heartbeat, IsJaxEnv
from covey.control.envs.layout import Layout
from covey.control.envs.model_files import model_files
from covey.control.envs.registry import EnvSource
from covey.control.host import messages
from covey.control.host.episodes import EpisodeJob, play
from covey.control.host.recording import record
from covey.control.host.reference_batch import ReferenceJob, sample
from covey.control.host.segments import SegmentJob, SegmentResult, collect
from covey.control.repeatability import Audit, Check, RecordedEpisode, Unrepeatable
from covey.control.rollout.types import Episodes
from covey.errors import UsageError
from covey.objects import held

HEARTBEAT_BYTES = 16


class SharedHeartbeat:
    """The number of calls into the environment and the id of the latest, in memory shared with the parent."""

    def __init__(self, descriptor: int) -> None:
        self.cells = memoryview(mmap.mmap(descriptor, HEARTBEAT_BYTES)).cast("q")

    def beat(self, env_id: int) -> None:
        cells = self.cells
        cells[0] += 1
        cells[1] = env_id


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
    drawn: bool = False  # whether importing those files drew random numbers


@dataclass
class Failed:
    cause: str
    tolerable: bool = True  # whether task.on_error applies to this failure


Request = EpisodeJob | ReferenceJob | SegmentJob | Check | Audit
Reply = Played | Sampled | SegmentResult | Checked | Failed


@randomness.redirected()
def serve(connection: Connection, heartbeat_file: int) -> None:
    heartbeat = SharedHeartbeat(heartbeat_file)
    try:
        sys.path[:0] = messages.receive(connection)
        source, size, threads, objects = connection.recv()
        held.receive(objects)
        heartbeat.beat(WHOLE_BATCH)
        envs, files = source.open(size, threads, heartbeat.beat)
    except IsJaxEnv as needs_device:
        messages.send(connection, needs_device)
        return
    except Exception as error:
        messages.send(connection, Failed(usercode.describe(error)))
        return
    batches: dict[int, BatchedEnv] = {0: envs}  # by their level of draft physics

    @cache
    def batch(level: int, layout: Layout | None) -> BatchedEnv:
        if level not in batches:
            batches[level] = source.open(size, threads, heartbeat.beat, level)[0]
        if layout is None:
            return batches[level]
        return arranged(batches[level], layout._replace(observations=envs.description.observations))

    try:
        messages.send(connection, Ready(envs.description, files))
        while True:
            reply = _reply(source, batch, messages.receive(connection), heartbeat.beat)
            heartbeat.beat(WHOLE_BATCH)
            messages.send(connection, reply)
            del reply  # free the reply before the next one is made
    finally:
        for opened in batches.values():
            opened.close()
        heartbeat.beat(WHOLE_BATCH)


def _reply(
    source: EnvSource, batch: Callable[[int, Layout | None], BatchedEnv], job: Request, heartbeat: Heartbeat
) -> Reply:
    try:
        if isinstance(job, ReferenceJob):
            return Sampled(sample(batch(0, job.layout), job))
        if isinstance(job, Check):
            reference, files = _check(source, batch(0, None), job, heartbeat), usercode.imported_files()
            return Checked(reference, files + model_files(None, files, source.args), importing.drawn)
        if isinstance(job, Audit):
            repeatability.audit(batch(0, None), job)
            return Checked()
        envs = batch(job.draft, job.policy.layout)
        if isinstance(job, SegmentJob):
            return collect(envs, job)
        return Played(*(play if job.record is None else record)(envs, job))
    except EpisodeError as error:
        return Failed(str(error), tolerable=not isinstance(error, Unrepeatable))
    except UsageError as error:
        return Failed(f"has a fault. {error}", tolerable=False)
    except Exception as error:
        return Failed(f"raised {usercode.describe(error)}")


def _check(source: EnvSource, envs: BatchedEnv, job: Check, heartbeat: Heartbeat) -> RecordedEpisode:
    def reopened() -> BatchedEnv:
        # Close first, in case only one copy can run. The next reset makes another.
        envs.close()
        return envs

    if envs.description.threaded:  # all the environments in a robot's batch share one instance
        return repeatability.check(envs, job.envs, lambda: source.open(1, 1, heartbeat)[0])
    return repeatability.check(envs, job.envs, None if job.envs > 1 else reopened)
