import os
import signal
import subprocess
import sys
import threading
import types
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import covey
from covey import RunError, UsageError
from runs import wait_for

X0 = np.zeros(4)
SCRIPT = """
import os, sys, time
import covey

def f(x):
    with open("calls", "a") as file:
        print(os.getpid(), file=file)
    while sys.argv[1] == "hang" and len(open("calls").readlines()) > 12:
        time.sleep(0.1)
    return -((x - 0.5) ** 2).sum()

print(covey.maximize(f, [0.0] * 4, steps=3, workers=2, out="search").fitness)
"""


@pytest.fixture(autouse=True)
def _nothing_is_left_running():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("batched", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_closure_runs_in_other_processes_with_the_same_result(batched, tmp_path):
    best = np.arange(4)

    def f(x):
        (tmp_path / str(os.getpid())).touch()
        return -((x - best) ** 2).sum(axis=-1)

    search = partial(covey.maximize, f, X0, steps=10, batched=batched, constraints=lambda x: x[3] - 0.5)
    two = search(workers=2)
    assert len({path.name for path in tmp_path.iterdir()} - {str(os.getpid())}) == 2
    one = search()
    assert (two.x.tolist(), two.fitness, two.evaluations) == (one.x.tolist(), one.fitness, one.evaluations)


def test_an_object_that_cannot_be_pickled_is_named():
    simulator = types.SimpleNamespace(size=3, parts={})
    simulator.parts.update(arm=[simulator], lock=threading.Lock())
    with pytest.raises(UsageError, match=r"simulator.parts\['lock'\], of type lock.*Create it inside f"):
        covey.maximize(lambda x: simulator.size, X0, workers=2)


@pytest.mark.slow
def test_a_module_that_a_worker_cannot_import_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    with pytest.raises(UsageError, match="No module named 'only_here'"):
        covey.maximize(lambda x: len(module.__name__), X0, workers=2)


def test_an_exception_passes_through_with_its_point_and_traceback():
    with pytest.raises(KeyError, match="gear") as raised:
        covey.maximize(lambda x: {}["gear"], X0, workers=2)
    (note,) = raised.value.__notes__
    assert "x = [0., 0., 0., 0.]" in note and "in <lambda>" in note


@pytest.mark.slow
def test_an_exception_that_cannot_be_pickled_is_described():
    def f(x):
        raise RuntimeError("stuck", threading.Lock())

    with pytest.raises(RunError, match=r"RuntimeError: \('stuck'"):
        covey.maximize(f, X0, workers=2)


def test_a_death_is_reported():
    with pytest.raises(RunError, match=r"A worker died \(signal 9.*x = \["):
        covey.maximize(lambda x: os.kill(os.getpid(), 9), X0, workers=2)


@pytest.mark.parametrize("workers", [0, -1, 1.5, True, 10**6])
def test_workers_is_a_count(workers):
    with pytest.raises(UsageError, match=r"^workers = "):
        covey.maximize(np.sum, X0, workers=workers)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_script_with_no_guard_leaves_nothing_running_and_goes_on(number):
    def calls():
        return Path("calls").read_text().split() if Path("calls").exists() else []

    def is_running(worker):
        return worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE

    # A process that a shell started in the background would ignore SIGINT.
    Path("script.py").write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    with subprocess.Popen([sys.executable, "script.py", "hang"], stderr=subprocess.DEVNULL) as script:
        wait_for(lambda: len(set(calls()[11:])) == 2 and len(calls()) >= 14)
        workers = psutil.Process(script.pid).children()
        script.send_signal(number)
    wait_for(lambda: not any(map(is_running, workers)), 10)
    printed = subprocess.check_output([sys.executable, "script.py", "finish"])
    expected = covey.maximize(lambda x: -((x - 0.5) ** 2).sum(), X0, steps=3)
    assert float(printed) == pytest.approx(expected.fitness, rel=1e-12)
    assert len(workers) == 2 and len(calls()) == expected.evaluations + 2


@pytest.mark.slow
def test_a_process_that_multiprocessing_spawned_can_have_workers():
    Path("script.py").write_text(
        "import covey, multiprocessing\n"
        "def f(x): return 7\n"
        "def search(): print(covey.maximize(f, [0.0], steps=0, workers=2).fitness)\n"
        "if __name__ == '__main__': multiprocessing.get_context('spawn').Process(target=search).start()"
    )
    assert subprocess.check_output([sys.executable, "script.py"]) == b"7.0\n"
