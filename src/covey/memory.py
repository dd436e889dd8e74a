"""How much memory this process may use."""

from pathlib import Path

import psutil

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def total() -> int:
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
    return min([int(psutil.virtual_memory().total), *(int(limit) for limit in limits if limit.isdigit())])
