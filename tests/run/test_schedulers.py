"""What a job scheduler, or a cluster's file system, does to a run."""

import errno
import fcntl
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from covey import UsageError
from covey.system import lock, signals
from runs import COVEY, recipe, rows, saved, slow, train

SCRIPT = [sys.executable, "-c", "import covey; covey.train('recipe.toml', out='run')"]


@pytest.mark.parametrize(
    ("words", "redirection"),
    [
        ([*COVEY, "train", "recipe.toml", "--out", "run"], "<&- >&- 2>&-"),
        slow([*COVEY, "train", "recipe.toml", "--out", "run"], "<&-"),
        slow([*COVEY, "train", "recipe.toml", "--out", "run"], ">&-"),
        slow(SCRIPT, "<&- >&-"),
    ],
)
def test_a_run_needs_no_standard_streams(words, redirection):
    saved(recipe("Chatty", 2), Path("recipe.toml"))
    done = subprocess.run(f"{shlex.join(words)} {redirection}", shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert rows("run")[-1]["step"] == 2


def test_a_reader_that_has_gone_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COVEY, "list"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.stderr == ""


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_schedulers_warning_is_held_unless_the_program_handles_it(number):
    with pytest.raises(SystemExit) as stop, signals.held():
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)
    assert stop.value.code == 128 + number

    heard = []
    signal.signal(number, lambda *_: heard.append(number))
    try:
        with signals.held():
            signal.raise_signal(number)
    finally:
        signal.signal(number, signal.SIG_DFL)
    assert heard == [number]


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)


def test_without_flock_a_run_trains_and_a_second_writer_is_still_refused(no_flock):
    run = train(recipe("Track", 1), "run")
    with lock.locked(run), pytest.raises(UsageError, match="another process is training"):
        train(recipe("Track", 2), run)
    assert rows(train(recipe("Track", 2), run))[-1]["step"] == 2


def test_without_flock_a_killed_writer_leaves_the_folder_free(no_flock):
    killed = "import os, pathlib, covey.system.lock as x; x.LEASE_SECONDS = 0.5\n"
    killed += "with x._leased(pathlib.Path()): os._exit(0)"
    subprocess.run([sys.executable, "-c", killed], check=True)
    assert Path(".lock-lease").exists()
    with lock.locked(Path()):
        pass
    assert not Path(".lock-lease").exists()


@pytest.mark.parametrize("out", [None, "run"])
def test_no_run_is_written_where_ray_will_delete_it(monkeypatch, out):
    job = Path("ray/session_1/runtime_resources/working_dir_files/_ray_pkg_0")
    job.mkdir(parents=True)
    monkeypatch.chdir(job)
    with pytest.raises(UsageError, match="which Ray deletes"):
        train(recipe("Bandit"), out)
    assert not os.listdir()
