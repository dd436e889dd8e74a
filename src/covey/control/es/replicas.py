"""How the replicas of an ES trainer divide a population, and check that they are still equal."""

import itertools
import math
import zlib

import numpy as np

from covey.control.policy.policy import Policy
from covey.control.task import ControlTask
from covey.run.protocols import Arrays, divided

_ROUNDS = 4  # each worker gets up to this many parts, so that one with long episodes can take fewer
_ROBOT_BATCH = 16  # in a smaller batch, the Python between two physics steps would take a noticeable share


def partition(task: ControlTask, population: int, episodes: int, workers: int, cores: int) -> list[range]:
    """Cut a population, whose members play `episodes` each, into parts for workers of these `cores`."""
    if task.device:  # each size of part is compiled, and a device is fastest with a large one
        return divided(population, workers)
    # A part lasts as long as its slowest core, so each of several cores needs more than one episode of it.
    smallest = workers * cores * (_ROBOT_BATCH if task.description.threaded else min(cores, 2))
    rounds = min(max(population * episodes // smallest, 1).bit_length(), _ROUNDS)
    # Each round has half of what is left, so that the workers finish together.
    ends = [population - (population >> done) for done in range(rounds)]
    parts = []
    for members in itertools.starmap(range, itertools.pairwise([*ends, population])):
        batches = math.ceil(len(members) * episodes / workers / task.pool.at_once_on(cores))
        parts += [members[some.start : some.stop] for some in divided(len(members), workers * batches)]
    return parts


def checksum(policy: Policy, state: Arrays) -> int:
    total = 0
    for array in (policy.weights, *policy.moments, *state.values()):
        total = zlib.crc32(np.ascontiguousarray(array).tobytes(), total)
    return total
