"""Holding a folder against other writers."""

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
    """The kernel lets go when this process dies."""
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
    """For a cluster's file system that has no flock: a marker file that its holder keeps renewing.

    A dead holder's marker is taken over at once on the same machine, and on another once it has run out.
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
