"""The compiled path: against evosax, against the population, and with a large policy.

    python benchmarks/device_speed.py [PART ...] [--peers PYTHON] [--plot FILE]

Each measurement is a process of its own, and the sides take turns. Covey's time is the whole of each step as
the run logs it, host included.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from speed import CORES, spread

from covey.control.device.hardware import XLA_FLAGS
from covey.recipe.validation import validate
from covey.run.provenance import cpu_name

HERE = Path(__file__).parent
# Covey's task, and the peer's. The peer plays every episode to the time limit in any case.
CASES = {
    "CartPole, fixed length": (f"{HERE}/altered.py:EndlessCartPole", "CartPole", 1),
    "Pendulum": ("jax:Pendulum-v1", "Pendulum", 1),
    "CartPole, first ten generations": ("jax:CartPole-v1", "CartPole", 2),
}
NETWORKS = ([16], [64, 64])
LARGE = [256, 256]
# The peer's devices and XLA flags. It may have Covey's too.
SETUPS = [(1, ""), (CORES, ""), (CORES, " ".join(f"{name}={value}" for name, value in XLA_FLAGS.items()))]


def child(task: str, method: dict, hidden: list[int], steps: int, seed: int, shared: bool) -> None:
    """Train, and with `shared`, play each step's episodes again under the mean alone."""
    from covey.control.es.trainer import ControlEsTrainer
    from covey.control.task import ControlTask

    model = {"hidden": hidden, "normalize": False}
    tables = {"seed": seed, "task": {"name": task}, "model": model, "compute": {"workers": CORES}}
    recipe = validate(tables | {"method": {"name": "openes", **method}})
    opened = ControlTask(recipe, HERE)
    policy, starts = opened.first_model(None), np.zeros(recipe.method.population, np.int64)
    started = time.perf_counter()
    trainer = ControlEsTrainer(recipe, opened, policy)
    figures = {"compile": time.perf_counter() - started, "seconds": 0.0, "shared": 0.0, "samples": 0}
    if shared:
        opened.play(policy, starts)
    for _ in range(steps):
        started = time.perf_counter()
        row = trainer.step()
        between = time.perf_counter()
        if shared:
            opened.play(trainer.model(), starts)
        figures["seconds"] += between - started
        figures["shared"] += time.perf_counter() - between
        figures["samples"] += row["samples"]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(figures | {"reward": row["train/reward"], "memory": memory}))


def ours(task, method, hidden, steps, seed=0, shared=False, cache=None) -> dict:
    with tempfile.TemporaryDirectory() as empty:
        arguments = json.dumps([task, method, hidden, steps, seed, shared])
        return _figures([sys.executable, __file__, "--child", arguments], XDG_CACHE_HOME=cache or empty)


def theirs(python: str, task: str, members: int, hidden: list[int], steps: int, setup: tuple) -> dict:
    devices, flags = setup
    arguments = map(json.dumps, (members, hidden, steps, devices))
    return _figures([python, HERE / "peer_evosax.py", task, *arguments], XLA_FLAGS=flags)


def _figures(command: list, **variables: str) -> dict:
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | variables)
    return json.loads(done.stdout)


def best_setup(python: str, *arguments) -> tuple:
    return min(SETUPS, key=lambda setup: theirs(python, *arguments, setup)["seconds"])


def generations(members: int) -> int:
    return int(np.clip(8192 // members, 2, 64))


def middle(runs: list[dict], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def peer(options: argparse.Namespace) -> None:
    for hidden in NETWORKS:
        for members in (128, 4096):
            setup = best_setup(options.peers, "CartPole", members, hidden, generations(members))
            for name, (task, twin, target) in CASES.items():
                steps, we, they = 10 if target == 2 else generations(members), [], []
                for seed in range(options.repeats):
                    we.append(ours(task, {"population": members}, hidden, steps, seed))
                    they.append(theirs(options.peers, twin, members, hidden, steps, setup))
                ratios = [b["seconds"] / a["seconds"] for a, b in zip(we, they, strict=True)]
                print(
                    f"{name}, {hidden}, {members} members: "
                    f"{1000 * middle(we, 'seconds') / steps:.1f} ms a step, "
                    f"evosax {1000 * middle(they, 'seconds') / steps:.1f} with setup {SETUPS.index(setup)}; "
                    f"ratio {spread(ratios, '.2f')}, target {target}; "
                    f"compile {middle(we, 'compile'):.1f} s against {middle(they, 'compile'):.1f}; "
                    f"mean length {middle(we, 'samples') / steps / members:.0f}; "
                    f"last reward {middle(we, 'reward'):.0f} against {middle(they, 'reward'):.0f}",
                    flush=True,
                )


def population(options: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    sizes, figure = [4**power for power in range(2, 8)], Figure((9, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), CASES, strict=False):
        task, twin, _ = CASES[name]
        lines = {"Covey": [], "evosax": []}
        for members in sizes:
            steps = generations(members)
            lines["Covey"].append(ours(task, {"population": members}, NETWORKS[1], steps)["seconds"] / steps)
            tries = (theirs(options.peers, twin, members, NETWORKS[1], steps, setup) for setup in SETUPS[:2])
            lines["evosax"].append(min(run["seconds"] for run in tries) / steps)
        for label, seconds in lines.items():
            print(
                f"{name}, {label}, ms a step at {sizes}: {[round(1000 * s, 1) for s in seconds]}", flush=True
            )
            axes.loglog(sizes, seconds, marker="o", label=label)
        axes.set(title=name, xlabel="Members", xticks=sizes, xticklabels=[f"{size:,}" for size in sizes])
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Seconds a generation")
    figure.axes[0].legend()
    figure.savefig(options.plot, dpi=110)


def large(options: argparse.Namespace) -> None:
    for rank in (0, 1):
        few, many = (ours("jax:Pendulum-v1", {"population": n, "rank": rank}, LARGE, 1) for n in (512, 8192))
        print(
            f"{LARGE}, rank {rank}: peak {few['memory']:.0f} MiB with 512 members, {many['memory']:.0f} with "
            f"8,192: {many['memory'] / few['memory'] - 1:+.0%}, target under 20%; "
            f"{few['seconds']:.2f} and {many['seconds']:.2f} s a step",
            flush=True,
        )
    for members in (512, 8192):
        method, steps = {"population": members, "rank": 1}, generations(members // 2) // 2
        runs = [ours("jax:Pendulum-v1", method, LARGE, steps, shared=True) for _ in range(options.repeats)]
        shares = [run["shared"] / run["seconds"] for run in runs]
        print(
            f"rank 1, {members} members: {spread(shares, '.0%')} of one shared policy, target 70%", flush=True
        )


def cache(_: argparse.Namespace) -> None:
    for task in ("jax:CartPole-v1", "mjx:Hopper-v5"):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (ours(task, {"population": 16}, [16], 1, seed, cache=folder) for seed in (0, 1))
        print(f"{task}: compiles in {cold['compile']:.1f} s, then from the cache in {warm['compile']:.1f} s")


def main() -> None:
    parts = {part.__name__: part for part in (peer, population, large, cache)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python that has evosax")
    parser.add_argument("--plot", default="docs/images/population.png")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return child(*options.child)
    print(f"{cpu_name()}, {CORES} cores; medians of {options.repeats} (least to most)", flush=True)
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
