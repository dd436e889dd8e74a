"""Locks a folder against other writers."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from covey.errors import UsageError
from covey.system import signals

LOCK = ".lock"
_LEASE = f"{LOCK}-lease"
LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, 524)  # 524 is Linux's own ENOTSUPP


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, or refuse if another process has it. The kernel releases it if this
    one dies.
    """
    with (folder / LOCK).open("a") as file, ExitStack() as stack:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(folder) from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            stack.enter_context(_leased(folder))
        yield


@contextmanager
def _leased(folder: Path) -> Iterator[None]:
    """Lock with a marker file that the holder keeps renewing, on a cluster file system that has no flock.

    If the holder dies, a process on the same machine takes over at once, and others wait for the lease to
    end.
    """
    from filelock import SoftFileLease, Timeout

    lease = SoftFileLease(folder / _LEASE, lease_duration=LEASE_SECONDS)
    try:
        with signals.immediate():
            lease.acquire(timeout=1.2 * LEASE_SECONDS)
    except Timeout:
        raise _taken(folder) from None
    try:
        yield
    finally:
        lease.release()


def _taken(folder: Path) -> UsageError:
    return UsageError(
        f"{folder} is locked: another process is training in it. "
        "Wait for that one or stop it, or choose another --out."
    )
