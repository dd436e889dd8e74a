"""On a real cluster of two nodes."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import covey
import tiny
from covey import RunError, UsageError
from covey.cluster.driver import assembled_on_ray
from covey.cluster.jobs import ScoreJob
from covey.cluster.resources import Resources
from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run.assembly import assembled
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


def on(cluster, workers):
    return {"compute.ray": cluster.address, "compute.workers": workers}


@contextmanager
def twins(tables, changes):
    """A trainer over Ray, and a function that steps it and holds it to one in this process."""
    tables = loading.read(tables)
    with (
        assembled(validate(tables), Path.cwd(), None, None) as (_, alone),
        assembled_on_ray(validate(loading.override(tables, changes)), Path.cwd(), None, None) as (_, shared),
    ):

        def step():
            assert shared.step() == alone.step()
            np.testing.assert_equal(shared.state(), alone.state())
            return shared.pool.ready

        yield shared.pool, step


def inside(pool, function):
    """What the function makes of each worker's replica."""
    return ray.get([worker.actor.__ray_call__.remote(function) for worker in pool._workers if worker.ready])


@pytest.mark.parametrize(("method", "workers"), [("ars", 2), slow("ga", 3)])
def test_workers_give_the_bits_of_one_process(cluster, method, workers):
    tables = recipe("Track", steps=5, method=method)
    tables["method"]["sigma"] = "auto"
    shared, alone = train(tables, "shared", on(cluster, workers)), train(tables, "alone")
    assert_same_state(shared, alone)
    assert timeless(shared) == timeless(alone)


@pytest.mark.slow
def test_auto_es_on_draft_physics_gives_the_bits_of_one_process(cluster):
    tables = loading.override(loading.read("hopper-es"), {"budget.steps": 45, "eval.episodes": 4})
    shared, alone = train(tables, "shared", on(cluster, 2)), train(tables, "alone")
    assert_same_state(shared, alone)
    assert timeless(shared) == timeless(alone)


def test_a_worker_that_dies_hangs_or_drifts_changes_nothing(cluster, caplog):
    def nudge(replica):
        trainer = replica._trainer
        trainer.restore({key: x + (x.dtype.kind == "f") for key, x in trainer.state().items()})

    with twins(recipe("KillsItsRayWorker", method="openes"), on(cluster, 3)) as (pool, step):
        assert step() == 3
        assert len(set(inside(pool, lambda _: ray.get_runtime_context().get_node_id()))) == 2
        inside(pool, nudge)
        step()
        assert "had drifted" in caplog.text

        os.kill(inside(pool, lambda _: os.getpid())[0], signal.SIGSTOP)
        pool._compute = (patient := pool._compute).model_copy(update={"timeout": 3.0})
        assert step() == 2 and "no answer in compute.timeout" in caplog.text
        pool._compute = patient

        caplog.clear()
        Path("armed").touch()
        step()
        assert "is lost, and others take its members" in caplog.text
        wait_for(lambda: step() == 3)
        assert "drifted" not in caplog.text


@pytest.mark.slow
def test_a_new_node_is_sent_the_users_files_and_joins(cluster):
    Path("mine").mkdir()
    shutil.copy(TOYS, "mine/neighbour.py")
    Path("mine/env.py").write_text("from neighbour import Track as Own\n\nopen('unlisted').close()\n")
    Path("unlisted").touch()
    with twins(recipe("mine/env.py:Own"), on(cluster, 4)) as (pool, step):
        assert step() == 3
        shutil.rmtree("mine")
        with cluster.node(cores=1):
            wait_for(lambda: step() == 4)
            step()
            assert sum(inside(pool, lambda replica: replica._task.files[0].exists())) == 1
        wait_for(lambda: step() == 3)


@pytest.mark.slow
def test_idle_workers_that_are_lost_together_cost_a_job_one_try(cluster):
    with twins(recipe("Track"), on(cluster, 3)) as (pool, step):
        step()
        for pid in inside(pool, lambda _: os.getpid()):
            os.kill(pid, signal.SIGKILL)
        assert len(pool.run([ScoreJob(range(2))])) == 1
        step()


@pytest.mark.slow
def test_a_lost_head_stops_the_run_and_its_last_step_is_saved(cluster):
    tables, log = recipe("Track", steps=10_000, pause=0.002), Path("run/metrics.jsonl")
    words = [*COVEY, "train", saved(tables, Path("recipe.toml")), "--out", "run"]
    with ExitStack() as stack:
        own = type(cluster)(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        with own.head(cores=1):
            driver = psutil.Popen([*words, f"compute.ray={own.address}"], stderr=subprocess.PIPE, text=True)
            stack.callback(lambda: driver.poll() is None and driver.kill())
            wait_for(lambda: log.exists() and log.read_text().count("\n") > 3)
        said = driver.communicate(timeout=50)[1]
    assert "head of the Ray cluster" in said and "covey resume" in said
    assert index("run")["row"]["step"] >= 3


@pytest.mark.slow
def test_a_lost_driver_leaves_nothing_running_and_its_run_goes_on(monkeypatch):
    tables, log = recipe("Track", steps=40, pause=0.002), Path("run/metrics.jsonl")
    words = [*COVEY, "train", saved(tables, Path("recipe.toml")), "compute.ray=local", "--out", "run"]
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    with psutil.Popen([*words, "checkpoint.minutes=0"], stderr=subprocess.DEVNULL) as driver:
        try:
            wait_for(lambda: log.exists() and log.read_text().count("\n") > 3)
            family = driver.children(recursive=True)
            agents = [x for x in family if x.cmdline()[0].endswith("Agent")]
            sockets = [x for process in family for x in process.net_connections() if x.status == "LISTEN"]
        finally:
            driver.kill()
    assert sockets and {x.laddr.ip.rpartition(":")[2] for x in sockets} == {"127.0.0.1"}
    for agent in agents:  # Ray's own, which end a minute later
        agent.kill()
    wait_for(lambda: all(not x.is_running() or x.status() == psutil.STATUS_ZOMBIE for x in family))
    assert 0 < index("run")["row"]["step"] < 40
    assert_same_state(covey.resume("run", {"compute.ray": False}, progress=False), train(tables, "alone"))


@pytest.mark.slow
def test_a_language_model_earns_the_same_rewards(cluster, llama):
    tables, changes = tiny.recipe(llama, turns=2), {"compute.chunk": 2, "method.temperature": 0.5}
    shared, alone = train(tables, "shared", changes | on(cluster, 2)), train(tables, "alone", changes)
    for key in ("train/reward", "train/max", "train/variety", "eval/reward"):
        assert [row.get(key) for row in rows(shared)] == [row.get(key) for row in rows(alone)]
    assert rows(shared)[-1]["eval/kl"] > 0


@pytest.mark.slow
def test_a_group_reward_sees_the_replies_of_every_worker(cluster, llama):
    Path("rows.csv").write_text("prompt\n" + "".join(f"{n}?\n" for n in range(40)))
    Path("r.py").write_text(
        "import os\n"
        "def rank(completions): return [sorted(completions).index(x) for x in completions]\n"
        "def size(completions): return [len(completions)] * len(completions)\n"
        f"def away(completions): return [os.getpid() != {os.getpid()}] * len(completions)\n"
    )
    task = {"name": "dataset", "train": "rows.csv", "reward": ["r.py:rank", "r.py:size", "r.py:away"]}
    tables = tiny.recipe(llama, steps=2) | {"task": task | {"max_tokens": 4}}
    changes = {"compute.chunk": 2, "method.sigma": "auto"}
    shared, alone = train(tables, "shared", changes | on(cluster, 2)), train(tables, "alone", changes)
    for key in ("train/parts/rank", "train/sigma", "train/variety", "eval/parts/rank"):
        assert [row.get(key) for row in rows(shared)] == [row.get(key) for row in rows(alone)]
    assert (rows(shared)[-1]["train/parts/size"], rows(shared)[-1]["train/parts/away"]) == (6, 1)


@pytest.mark.slow
def test_a_compiled_run_goes_on_over_ray(cluster):
    tables = recipe("jax:Pendulum-v1", method="openes", steps=2)
    alone = train(tables, "alone", {"budget.steps": 4})
    shared = covey.resume(train(tables, "shared"), on(cluster, 1) | {"budget.steps": 4}, progress=False)
    assert rows(shared)[-1]["train/reward"] == pytest.approx(rows(alone)[-1]["train/reward"], rel=1e-2)
    np.testing.assert_allclose(covey.load(shared).weights, covey.load(alone).weights, atol=1e-4)


@pytest.mark.parametrize(
    ("nodes", "busy", "gpu", "cores"),
    [
        ([(16, 0)] * 3, 0, False, 16),
        ([(2, 0), (16, 0), (16, 0)], 0, False, 16),  # a small head is left to the driver
        ([(8, 0), (12, 0)], 0, False, 6),
        ([(16, 0)] * 3, 1, False, 1),
        ([(2, 0), (64, 8), (16, 1)], 0, True, 8),
    ],
)
def test_workers_are_as_large_as_the_nodes_allow(monkeypatch, nodes, busy, gpu, cores):
    listed = [{"Alive": True, "Resources": {"CPU": cpus, "GPU": gpus}} for cpus, gpus in nodes]
    total = {key: sum(node["Resources"][key] for node in listed) for key in ("CPU", "GPU")}
    monkeypatch.setattr(ray, "nodes", lambda: listed)
    monkeypatch.setattr(ray, "cluster_resources", lambda: total)
    monkeypatch.setattr(ray, "available_resources", lambda: total | {"CPU": total["CPU"] - busy})
    changes = {"compute.ray": "auto", "compute.device": "cuda" if gpu else "cpu"}

    def size(more):
        tables = loading.override(loading.read("concision-lora-es"), changes | more)
        return Resources.of(validate(tables), whole_nodes=True).cores

    assert [size({}), size({"compute.cores": 2}), size({"compute.workers": 2})] == [cores, 2, 1]


def test_a_task_that_fails_on_a_worker_stops_the_run_with_its_cause(cluster):
    with pytest.raises(RunError, match=r"(?s)gripper jammed.*toys.py, line"):
        train(recipe("Faulty", fault="raise"), "run", on(cluster, 1))
    assert index("run")["row"]["step"] == 0


def test_a_package_that_only_the_driver_has_is_named(cluster, tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    shutil.copy(TOYS, installed / "only_here.py")
    monkeypatch.syspath_prepend(installed)
    Path("env.py").write_text("from only_here import Track\n")
    with pytest.raises(UsageError, match=r"(?s)cannot start.*only_here.*needs the driver's packages"):
        train(recipe("env.py:Track"), "run", on(cluster, 1))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"compute.device": "cuda"}, "a GPU and 1 core"), ({"compute.cores": 3}, "3 cores")],
)
def test_what_no_node_has_is_named(cluster, llama, changes, cause):
    with pytest.raises(UsageError, match=f"No node of the Ray cluster has {cause}"):
        train(tiny.recipe(llama), "run", on(cluster, 1) | changes)
    assert not ray.is_initialized()


def test_an_address_without_a_cluster_is_refused():
    def greet():
        with server.accept()[0] as line:
            line.sendall(b"SSH-2.0\r\n")
            line.recv(100)

    with socket.create_server(("127.0.0.1", 0)) as server:
        changes = {"compute.ray": f"127.0.0.1:{server.getsockname()[1]}"}
        threading.Thread(target=greet).start()
        with pytest.raises(UsageError, match=r"no Ray cluster at .*something else answers"):
            train(recipe("Track"), "run", changes)
    with pytest.raises(UsageError, match=r"no Ray cluster at .*refused"):
        train(recipe("Track"), "run", changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compute.ray": "local", "method.name": "ppo"}, "shares the members of an evolution strategy"),
        ({"compute.ray": True}, "is not the address of a cluster"),
        ({"compute.ray": "ray://head:10001"}, "is not the address of a cluster"),
        ({"compute.ray": "local", "compute.device": "cuda:1"}, "Ray gives each worker its GPU"),
        ({"compute.workers": 1440}, "needs a cluster"),
        ({"compute.engine": "vllm"}, "for language models"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, cause):
    with pytest.raises(UsageError, match=cause):
        train(recipe("Track"), "run", changes)


def test_a_sweep_gives_each_run_a_worker(cluster, tmp_path):
    file = saved(recipe("Track") | {"method": {"name": "a2c"}}, tmp_path / "toy.toml")
    result = command("sweep", file, "seed=0,1", f"compute.ray={cluster.address}", "--out", "sweep")
    assert result.returncode == 0, result.stderr
    assert [index(f"sweep/toy,seed={seed}")["row"]["step"] for seed in (0, 1)] == [4, 4]


@pytest.mark.slow
def test_a_worker_that_has_a_whole_node_gives_the_bits_of_one_process(cluster):
    """This comes last, because Ray counts the large node for a while after it has been killed."""
    tables = recipe("Track") | {"compute": {}}
    with cluster.node(cores=30), twins(tables, {"compute.ray": cluster.address}) as (pool, step):
        assert [step(), step(), pool._resources.cores] == [1, 1, 30]
