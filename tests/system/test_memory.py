import subprocess
import sys

import psutil
import pytest

from covey.system import memory

V2 = "30 25 0:26 {root} {mount} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "31 25 0:27 / {mount}/cpu rw - cgroup cgroup rw,cpu\n"
V1 += "32 25 0:28 {root} {mount} rw - cgroup cgroup rw,memory\n"
NO_V1_LIMIT = 9223372036854771712


@pytest.mark.parametrize(
    ("membership", "mounts", "root", "files"),
    [
        ("0::/slurm/job/step", V2, "/", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 5000}),
        ("0::/slurm/job", V2, "/", {"slurm/job/memory.max": 5000, "slurm/other/memory.max": 10}),
        ("0::/a/b", V2, "/", {"a/b/memory.max": 9000, "a/memory.max": 5000}),
        ("0::/", V2, "/", {"memory.max": 5000}),
        (
            "5:cpu:/other\n4:memory:/slurm/job\n0::/",
            V1,
            "/",
            {
                "slurm/job/memory.limit_in_bytes": 5000,
                "other/memory.limit_in_bytes": 10,
                "memory.limit_in_bytes": NO_V1_LIMIT,
            },
        ),
        ("4:memory:/docker/abc", V1, "/docker/abc", {"memory.limit_in_bytes": 5000}),
        ("4:memory:/docker/abc/job", V1, "/docker/abc", {"job/memory.limit_in_bytes": 5000}),
    ],
)
def test_the_lowest_limit_of_the_cgroup_and_its_ancestors_counts(
    membership, mounts, root, files, tmp_path, monkeypatch
):
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, mount=tmp_path / "fs"))
    for name, limit in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{limit}\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    assert memory.total() == 5000
    assert "cgroup" in memory.describe()


def test_without_cgroups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    assert memory.total() == psutil.virtual_memory().total


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize("option", ["-v", "-d"])
def test_ulimit_counts(option):
    code = "from covey.system import memory; print(memory.total(), memory.describe())"
    command = ["bash", "-c", f'ulimit {option} 524288 && exec "$0" -c "$1"', sys.executable, code]
    assert (
        subprocess.check_output(command, text=True) == f"{2**29} `ulimit {option}` allows 0.5 GiB of memory\n"
    )


def limited(mebibytes, *words):
    command = ["bash", "-c", f'ulimit -v {mebibytes * 1024} && exec "$@"', "-", sys.executable, *words]
    return subprocess.run(command, text=True, capture_output=True, check=False)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
def test_threads_do_not_use_up_ulimit():
    code = """
import threading, psutil
from covey.system import memory
memory.spare_address_space()
threading.stack_size(2**18)
all_started, before = threading.Barrier(7), psutil.Process().memory_info().vms
for _ in range(6):
    threading.Thread(target=lambda: (bytearray(10_000), all_started.wait())).start()
print(psutil.Process().memory_info().vms - before)
all_started.wait()
"""
    assert int(limited(2048, "-c", code).stdout) < 2**26


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
def test_a_command_that_runs_out_of_memory_names_the_limit():
    code = "from covey import cli; cli.app = lambda *_, **__: bytearray(2**30); cli.main()"
    result = limited(512, "-c", code)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "`ulimit -v` allows 0.5 GiB" in result.stderr
