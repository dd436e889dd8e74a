"""Starts Ray or joins a cluster, and explains failures of the connection."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import loky
import ray
from ray._private import ray_constants
from ray.exceptions import RayError

from covey.errors import RunError, UsageError
from covey.recipe.settings import ComputeSettings
from covey.system import signals
from covey.system.environ import variables

_CONNECT_SECONDS, _BUSY_HEAD_SECONDS = 5, 15
_THROWAWAY_TOKEN = secrets.token_hex(32)
_START_ONE = 'Check compute.ray, start a cluster with `ray start --head`, or use compute.ray = "local".'


@contextmanager
def connected(compute: ComputeSettings) -> Iterator[None]:
    if ray.is_initialized():  # the calling program owns this connection
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints there when a worker dies
        stack.callback(ray.shutdown)
        if compute.ray == "local":
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-ray-"))
            cores = compute.workers * compute.worker_cores if compute.workers else loky.cpu_count()
            # Ray then listens only on this machine, as on a Mac. It has already read the variable on import.
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            settings = (
                offline_variables(Path(home)) | _token() | {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
            )
            options = {"num_cpus": cores, "include_dashboard": False}
        else:
            if compute.ray != "auto" and (cause := _ping(str(compute.ray), _CONNECT_SECONDS)):
                raise UsageError(f"There is no Ray cluster at {compute.ray}: {cause}. {_START_ONE}")
            settings, options = {"RAY_USAGE_STATS_ENABLED": "0"}, {}
        try:
            with variables(settings), signals.kept():
                ray.init(compute.ray, log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:
            cause = str(error).strip()[:500]
            raise UsageError(f'Cannot use Ray at "{compute.ray}": {cause}\n{_START_ONE}') from None
        signals.check()
        yield


def offline_variables(home: Path) -> dict[str, str]:
    """Return the environment variables under which a Ray head contacts no outside service.

    With usage statistics off, Ray still queries three clouds' metadata services, unless its home folder holds
    this file. So the head gets a home of its own, and each worker is given back the user's.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}


def _token() -> dict[str, str]:
    """Ray reads its token once in a process, so it must be the user's own if there is one."""
    if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        return {}
    own = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(own)} if own.is_file() else {"RAY_AUTH_TOKEN": _THROWAWAY_TOKEN}


class HeadLost(RunError):
    pass


def check_head() -> None:
    """Raise if the head is lost. A call to Ray would block for a minute and then exit without saving."""
    address = ray.get_runtime_context().gcs_address
    if cause := _ping(address, _BUSY_HEAD_SECONDS):
        raise HeadLost(f"The head of the Ray cluster at {address} is lost: {cause}. Start the cluster again.")


def cause_of(error: RayError) -> str:
    """Return the last line of Ray's message, which gives the cause after identifiers or a traceback."""
    return str(error).strip().rpartition("\n")[2].strip()[:300]


def _ping(address: str, seconds: float) -> str | None:
    """Return why no head answers, or None. Ray itself would retry for many minutes and ignore signals."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), seconds) as connection:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            settings_frame = connection.recv(4)[3:] == b"\x04"  # gRPC's reply to the HTTP/2 preface
            return None if settings_frame else "something else answers there"
    except (OSError, OverflowError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error)
