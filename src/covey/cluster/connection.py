"""Starting Ray or joining a cluster, and telling what has gone wrong with it."""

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
    if ray.is_initialized():  # by the calling program, whose connection it is
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints there when a worker dies
        stack.callback(ray.shutdown)
        if compute.ray == "local":
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-ray-"))
            cores = compute.workers * compute.cores if compute.workers else loky.cpu_count()
            # It then listens only on this machine, as on a Mac. Ray has read the variable on import.
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            settings = discreet(Path(home)) | _token() | {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
            options = {"num_cpus": cores, "include_dashboard": False}
        else:
            if compute.ray != "auto" and (cause := _knock(str(compute.ray), _CONNECT_SECONDS)):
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


def discreet(home: Path) -> dict[str, str]:
    """The variables under which a Ray head contacts nobody.

    With its statistics off, it still asks three clouds' metadata services where it is, unless its home
    folder holds this file. So it gets a home of its own, and each worker is given back the user's.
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
    """Without it, a call to Ray blocks for a minute and then ends the process, with nothing saved."""
    address = ray.get_runtime_context().gcs_address
    if cause := _knock(address, _BUSY_HEAD_SECONDS):
        raise HeadLost(f"The head of the Ray cluster at {address} is lost: {cause}. Start the cluster again.")


def gist(error: RayError) -> str:
    """Ray's message lists identifiers or a traceback first, and ends with the cause."""
    return str(error).strip().rpartition("\n")[2].strip()[:300]


def _knock(address: str, seconds: float) -> str | None:
    """Why no head answers there. Ray itself would try for many minutes, and take no signal meanwhile."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), seconds) as line:
            line.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            settings_frame = line.recv(4)[3:] == b"\x04"  # gRPC's answer to that
            return None if settings_frame else "something else answers there"
    except (OSError, OverflowError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error)
