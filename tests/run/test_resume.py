"""However a run stops, going on gives the run that would have happened."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import covey
from covey import RunError, UsageError
from runs import (
    COVEY,
    TOYS,
    assert_same_state,
    command,
    index,
    recipe,
    rows,
    saved,
    slow,
    timeless,
    train,
    wait_for,
)

SLOW = recipe("Track", steps=24, method="openes", pause=0.001)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(SLOW, tmp_path_factory.mktemp("undisturbed"))


@contextmanager
def training(tables, past_step):
    """`covey train` in a process of its own, once it has logged a given step."""
    log = Path("run/metrics.jsonl")
    words = [*COVEY, "train", saved(tables, Path("recipe.toml")), "--out", "run"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: log.exists() and log.read_text().count("\n") > past_step)
            yield process
        finally:
            process.kill()


def assert_same_run(run, other):
    assert_same_state(run, other)
    assert timeless(run) == timeless(other)
    assert index(run)["best"] == index(other)["best"]
    assert sorted(os.listdir(Path(run, "checkpoints"))) == sorted(os.listdir(Path(other, "checkpoints")))
    seconds = [row["seconds"] for row in rows(run)]
    assert seconds == sorted(seconds)


# tests/evolution restores every strategy. The GA is here because its model is a member, not a mean.
@pytest.mark.parametrize("method", [slow("ars"), "openes", "ga"])
def test_ten_steps_equal_four_then_six(method):
    uninterrupted = train(recipe("Track", steps=10, method=method), "uninterrupted")
    covey.resume(train(recipe("Track", steps=4, method=method), "run"), {"budget.steps": 10}, progress=False)
    assert_same_run("run", uninterrupted)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, slow(signal.SIGUSR1)])
def test_a_signal_saves_the_last_whole_step(undisturbed, number):
    with training(SLOW, past_step=4) as process:
        for each in [*psutil.Process(process.pid).children(), process]:  # as a scheduler does it
            each.send_signal(number)
        _, stderr = process.communicate(timeout=30)
    assert process.returncode == 128 + number
    assert 4 <= index("run")["row"]["step"] == rows("run")[-1]["step"] < 24
    assert "covey resume run" in stderr
    assert "Traceback" not in stderr
    assert_same_run(covey.resume("run", progress=False), undisturbed)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hung_worker_does_not_outlive_the_run(number):
    with training(recipe("Faulty", steps=10**6, fault="hang", switch="on"), past_step=0) as process:
        Path("on").touch()
        time.sleep(0.5)
        (worker,) = psutil.Process(process.pid).children()
        process.send_signal(number)
        process.wait(timeout=30)
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, seconds=30)


def test_after_kill_9_the_same_command_goes_on(undisturbed):
    for step in (0, 7, 14):
        with training(SLOW, past_step=step) as process:
            process.kill()
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 99, "seco')
    assert command("train", "recipe.toml", "--out", "run").returncode == 0
    assert_same_run("run", undisturbed)


def test_a_second_writer_is_refused_but_a_reader_is_not():
    tables = recipe("Track", steps=10**6) | {"checkpoint": {"minutes": 0}}
    with training(tables, past_step=2):
        for second in (lambda: train(tables, "run"), lambda: covey.resume("run")):
            with pytest.raises(UsageError, match="another process is training"):
                second()
        seen = set()
        wait_for(lambda: seen.add(covey.load("run").moments.seen) or len(seen) > 20)


@pytest.mark.parametrize("limit", [300, 30_000])
def test_a_file_that_cannot_grow_stops_the_run_cleanly(undisturbed, limit):
    assert_stops_cleanly(SLOW, limit)
    assert_same_run(train(SLOW, "run"), undisturbed)


def assert_stops_cleanly(tables, limit):
    confined = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    confined += "; import covey.__main__"
    words = [sys.executable, "-c", confined, "train", saved(tables, Path("recipe.toml")), "--out", "run"]
    stopped = subprocess.run(words, capture_output=True, text=True)
    assert stopped.returncode == 1
    assert "error: Could not write" in stopped.stderr
    assert "Traceback" not in stopped.stderr


@pytest.mark.slow
def test_a_log_that_cannot_grow_stops_the_run_mid_line():
    tables = recipe("Track", steps=30)
    assert_stops_cleanly(tables, limit=3_000)
    assert not Path("run/metrics.jsonl").read_text().endswith("\n")
    assert_same_run(train(tables, "run"), train(tables, "uninterrupted"))


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_loses_nothing(run, monkeypatch):
    changes = {"budget.steps": 8, "checkpoint.minutes": 0, "eval.every": 0}
    uninterrupted, sync = (
        covey.resume(shutil.copytree(run, "uninterrupted"), changes, progress=False),
        os.fsync,
    )
    for full_at in itertools.count():
        calls = itertools.count()

        def filling(descriptor, calls=calls, full_at=full_at):
            if next(calls) >= full_at:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            try:
                covey.resume(run, changes, progress=False)
                break
            except RunError as error:
                assert "No space left" in str(error)
        assert covey.load(run).moments.seen == index(run)["row"]["samples"]
    assert full_at > 8
    assert_same_run(run, uninterrupted)


def test_a_finished_run_and_its_recipe_are_left_as_they_are(run):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    before = contents()
    covey.resume(run)
    covey.resume(run, {"budget.steps": 2})
    train(recipe("Track", steps=6), run)
    assert contents() == before


def test_resuming_twice_changes_only_what_was_asked(run):
    before = (run / "recipe.toml").read_text()
    for steps in (7, 8):
        covey.resume(run, {"budget.steps": steps}, progress=False)
    assert (run / "recipe.toml").read_text() == before.replace("steps = 6", "steps = 8") != before


def test_the_saved_recipe_repeats_the_run(run):
    assert_same_run(train(run / "recipe.toml", "again"), run)


def test_another_recipe_is_refused(run):
    with pytest.raises(UsageError, match=r"another recipe: its method.sigma is 0.1, not 0.2"):
        train(recipe("Track", steps=9), run, {"method.sigma": 0.2})
    with pytest.raises(UsageError, match="resume cannot change seed"):
        covey.resume(run, {"seed": 1})
    assert rows(run)[-1]["step"] == 6


def test_other_evaluation_episodes_rescore_the_best(run):
    covey.resume(run, {"budget.steps": 7, "eval.seed": 5}, progress=False)
    assert index(run)["best"]["reward"] == covey.evaluate(run, best=True).reward


def test_a_project_that_has_moved_goes_on(tmp_path, caplog):
    (tmp_path / "old").mkdir()
    shutil.copy(TOYS, "old/mine.py")
    train(recipe("old/mine.py:Track"), "old/run")
    Path("old").rename("new")
    with pytest.raises(UsageError, match="another recipe"):
        covey.resume("new/run", {"task.name": "new/mine.py:Bandit"})
    assert rows(train(recipe("new/mine.py:Track", steps=5), "new/run"))[-1]["step"] == 5
    assert not caplog.messages


def test_cores_without_ray_point_to_workers(caplog):
    train(recipe("gym:CartPole-v1", 1) | {"compute": {"cores": 8}}, "run")
    assert "set compute.workers" in caplog.text


@pytest.mark.slow
def test_training_outlives_the_reader_of_its_progress():
    with training(SLOW, past_step=1) as process:
        process.stderr.close()
        process.wait(timeout=90)
    assert (process.returncode, rows("run")[-1]["step"]) == (0, 24)


def test_resume_notices_a_changed_file_and_works_from_anywhere(tmp_path, monkeypatch, caplog):
    module = Path(shutil.copy(TOYS, tmp_path / "mine.py"))
    run = train(recipe("gym:mine:Track-v0"), tmp_path / "run")
    monkeypatch.chdir(run)
    covey.resume(run, {"budget.steps": 5}, progress=False)
    assert not caplog.messages
    module.write_text(module.read_text() + "# edited\n")
    covey.resume(run, {"budget.steps": 6}, progress=False)
    assert f"{module} has changed" in caplog.text
    assert [change["step"] for change in json.loads((run / "run.json").read_text())["changes"]] == [5]
