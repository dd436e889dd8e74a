import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from covey.cluster.connection import offline_variables
from runs import wait_for


class Cluster:
    """Nodes of Ray on this machine, each made by `ray start`."""

    def __init__(self, home):
        self.home = Path(home)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def head(self, cores):
        own = f"--head --port={self.port} --include-dashboard=false --temp-dir={self.home}"
        return self.node(cores, own.split())

    @contextmanager
    def node(self, cores, words=None):
        common = f"--block --disable-usage-stats --num-cpus={cores} --object-store-memory=100000000"
        common += " --num-gpus=0 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", *common.split()]
        # Even with its statistics off, a head would report that they are off.
        variables = os.environ | offline_variables(self.home) | {"RAY_USAGE_STATS_REPORT_URL": "off"}
        with tempfile.NamedTemporaryFile(dir=self.home) as log:
            process = psutil.Popen(
                [*ray, *(words or [f"--address={self.address}"])],
                env=variables | {"PYTHONUNBUFFERED": "1"},
                cwd=self.home,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            try:
                wait_for(lambda: "runtime started" in Path(log.name).read_text() or process.poll())
                assert process.poll() is None, Path(log.name).read_text()
                yield
            finally:
                with suppress(psutil.NoSuchProcess):
                    for each in [process, *process.children(recursive=True)]:
                        with suppress(psutil.NoSuchProcess):
                            each.send_signal(signal.SIGKILL)
                process.wait()


@pytest.fixture(scope="module")
def cluster():
    """Two nodes, with room for three workers."""
    with ExitStack() as stack:
        # Not under pytest's folder, which is too long a path for a socket.
        cluster = Cluster(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        stack.enter_context(cluster.head(cores=1))
        stack.enter_context(cluster.node(cores=2))
        yield cluster
