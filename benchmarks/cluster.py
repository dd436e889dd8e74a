"""ES over Ray, with compute.ray = "local": the same bits, efficiency, bytes, and the driver's cost.

    python benchmarks/cluster.py [bits|humanoid|language|bytes|driver ...] [--repeats N] [--nodes N ...]

Run nothing beside it. Efficiency is samples a second, without the first step, start-up and evaluation.
"""

import argparse
import hashlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil

from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run.assembly import assembler
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

EFFICIENCY = {
    "humanoid": "humanoid-ars method.population=256 budget.steps=12",
    "language": "concision-lora-es method.sigma=0.022 method.population=32 budget.steps=3",
}
PROJECTED, CORES, EPISODES_EACH = 90, 16, 2  # nodes, cores of a node, and episodes of a core in a step


class Sleeper(gymnasium.Env):
    """An environment with Humanoid's spaces, which sleeps in place of simulating."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (348,))
    action_space = gymnasium.spaces.Box(-1, 1, (17,))

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(348, np.float32), {}

    def step(self, action):
        time.sleep(self.seconds)
        return self.np_random.random(348, np.float32), float(action[0]), True, False, {}


def opened(source, workers: int | None, overrides: dict | None = None):
    """Open a task and its trainer on that many Ray workers, or with none in this process."""
    compute = {"compute.ray": "local", "compute.workers": workers} if workers else {}
    recipe = validate(loading.override(loading.read(source), (overrides or {}) | compute))
    return assembler(recipe.compute)(recipe, Path.cwd(), None, None)


def sleeping(members: int, seconds: float = 0.0, hidden: tuple = ()) -> dict:
    return {
        "task": {"name": f"{Path(__file__).resolve()}:Sleeper", "args": {"seconds": seconds}},
        "model": {"hidden": hidden},
        "method": {"name": "openes", "population": members},
    }


def bits() -> None:
    for workers, killed in ((None, False), (2, False), (3, False), (3, True)):
        with opened("halfcheetah-ars", workers) as (_, trainer):
            for step in range(6):
                if killed and step == 3:
                    family = psutil.Process().children(recursive=True)
                    victim = next(x for x in family if x.name().startswith("ray::Replica"))
                    threading.Timer(0.05, os.kill, (victim.pid, signal.SIGKILL)).start()
                trainer.step()
            digest = hashlib.sha256(trainer.model().weights.tobytes()).hexdigest()[:16]
        print(f"{workers or 'no'} workers{', one killed mid-step' * killed}: {digest}", flush=True)


def rate(*commands: str) -> float:
    """Run the commands at the same time, and return the sum of their samples per second."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = {f"{scratch}/{number}": words for number, words in enumerate(commands)}
        train = [sys.executable, "-m", "covey", "train"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started = [subprocess.Popen([*train, *x.split(), "--out", out], **quiet) for out, x in runs.items()]
        assert {process.wait() for process in started} == {0}, commands
        ends = [(rows[1], rows[-1]) for rows in (list(RunFolder(out).rows()) for out in runs)]
    return sum((b["samples"] - a["samples"]) / (b["seconds"] - a["seconds"]) for a, b in ends)


def efficiency(name: str, repeats: int) -> None:
    from speed import spread

    words, shares = f"{EFFICIENCY[name]} eval.every=0 eval.episodes=2", []
    for _ in range(repeats):
        alone = rate(*[f"{words} compute.workers=1"] * 2)
        shared = rate(f"{words} compute.ray=local compute.workers=2")
        shares.append(shared / alone)
        print(f"  two runs {alone:,.1f} samples/s, two workers {shared:,.1f}", flush=True)
    print(f"{name}: {spread(shares, '.0%')} of two independent runs; target 90%")


def traffic(steps: int = 20) -> None:
    for hidden in ((3,), (840, 840)):
        with opened(sleeping(32, hidden=hidden), 2) as (_, trainer):
            trainer.step()
            before = trainer.pool.bytes
            for _ in range(steps):
                trainer.step()
        each = (trainer.pool.bytes - before) / steps
        print(f"{trainer.model().weights.size:,} parameters: {each:,.0f} bytes a step", flush=True)


def driver(pools: list[int], steps: int = 40, seconds: float = 0.25) -> None:
    """Each node is a worker with a process for each of its cores, all asleep on this machine.

    The driver's CPU time, over all its threads, is taken as time in which every core waits. So is a worker's.
    """
    costs = []
    for nodes in pools:
        tables = sleeping(EPISODES_EACH * CORES * nodes, seconds)
        with opened(tables, nodes, {"compute.cores": CORES}) as (_, trainer):
            while trainer.pool.ready < nodes:
                trainer.step()
            for _ in range(4):  # the updates are compiled, and the workers start their processes
                trainer.step()
            family = psutil.Process().children(recursive=True)
            workers = [x for x in family if x.name().startswith("ray::Replica")]
            cpu, wall, theirs = time.process_time(), time.perf_counter(), cpu_seconds(workers)
            for _ in range(steps):
                trainer.step()
            costs.append((time.process_time() - cpu) / steps)
            share = EPISODES_EACH * seconds * steps / (time.perf_counter() - wall)
            each = (cpu_seconds(workers) - theirs) / steps / nodes
        print(
            f"{nodes} x {CORES} cores: the driver takes {costs[-1] * 1e3:.1f} ms a step, and a worker "
            f"{each * 1e3:.1f} ms; {share:.0%} asleep",
            flush=True,
        )
    slope, fixed = statistics.linear_regression(pools, costs)

    # Each worker then repeats the update, whose cost grows with the population.
    with opened(sleeping(EPISODES_EACH * CORES * PROJECTED), None) as (_, trainer):
        trainer.step()
        started = time.process_time()
        for _ in range(steps):
            trainer.update(trainer.last_update)
        update = (time.process_time() - started) / steps
    cost = fixed + slope * PROJECTED + each + update
    print(f"Projection to {PROJECTED} nodes, at {slope * 1e3:.2f} ms each and {update:.2f} s to update:")
    shares = ", ".join(f"{work / (work + cost):.0%} at {work} s" for work in (0.5, 2, 10))
    print(f"  {cost:.2f} s a step. By a core's episodes: {shares}; 90% from {9 * cost:.1f} s (target 2)")


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2, 4, 6])
    options = parser.parse_args()
    print(cpu_name())
    others = {"bits": bits, "bytes": traffic, "driver": lambda: driver(options.nodes)}
    for name in options.names or [*EFFICIENCY, *others]:
        efficiency(name, options.repeats) if name in EFFICIENCY else others[name]()


if __name__ == "__main__":
    main()
