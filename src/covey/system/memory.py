"""How much memory this process may use, and which limit sets that amount."""

import ctypes
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROC = Path("/proc/self")
_RLIMITS = {resource.RLIMIT_AS: "ulimit -v", resource.RLIMIT_DATA: "ulimit -d"}
_CGROUP_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}
_M_ARENA_MAX = -8  # for glibc's mallopt
# The out-of-memory messages of JAX, PyTorch, the kernel, the dynamic loader and safetensors.
_RAN_OUT = re.compile(
    "RESOURCE_EXHAUSTED|out of memory|can(not|'t) allocate memory|failed to map segment|pointer is null", re.I
)


class Limit(NamedTuple):
    size: int  # in bytes
    source: str


def total() -> int:
    """Return the lowest limit in bytes. Unlike the free memory, this is the same at every resume."""
    return _lowest().size


def describe() -> str:
    """Describe the lowest limit in a clause, such as "`ulimit -v` allows 4.0 GiB of memory"."""
    size, source = _lowest()
    return f"{source} {size / 2**30:,.1f} GiB of memory"


def ran_out(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_RAN_OUT.search(str(error)))


def spare_address_space() -> None:
    """Under `ulimit -v`, stop glibc reserving 64 MiB for each thread: the limit counts that unused space."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        os.environ.setdefault("MALLOC_ARENA_MAX", "1")  # for the workers
        with suppress(AttributeError, ValueError):  # other C libraries have no such setting
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, int(os.environ["MALLOC_ARENA_MAX"]))


def _lowest() -> Limit:
    machine = Limit(int(psutil.virtual_memory().total), "this machine has")
    return min([machine, *_cgroup_limits(_PROC), *_resource_limits()])


def _resource_limits() -> Iterator[Limit]:
    for kind, command in _RLIMITS.items():
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Limit(size, f"`{command}` allows")


@cache
def _cgroup_limits(proc: Path) -> list[Limit]:
    """Return the limits of this process's cgroup and its ancestors. Slurm sets one on the job's cgroup."""
    limits = []
    for file in _cgroup_files(proc):
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or "max" in it
            limits.append(Limit(int(file.read_text()), "the job or container (its cgroup) allows"))
    return limits


def _cgroup_files(proc: Path) -> Iterator[Path]:
    try:
        memberships, mounts = ((proc / name).read_text(errors="replace") for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    groups = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts.splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind in groups and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container may have only its own part of the hierarchy mounted.
            inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            for group in (inside, *inside.parents):
                yield Path(mount_point, group, _CGROUP_FILES[kind])
