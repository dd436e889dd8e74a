"""Samples per second of RL, against Stable-Baselines3 and rejax with the same settings and networks.

    python benchmarks/rl_speed.py [RECIPE ...] [--peers PYTHON] [--rejax PYTHON]

Each measurement is a process of its own, and the sides take turns. Start-up, compilation, warm-up and
evaluation are left out on both sides. Stable-Baselines3 gets the quickest of its setups.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from speed import CORES, spread

from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

HERE = Path(__file__).parent
REPLAY = {"method.warmup": 500, "budget.samples": 1000}
# The recipe, what shortens it, and the target.
CASES = {
    "cartpole-ppo": ({"budget.samples": 6 * 2048}, 3),
    "hopper-ppo": ({"budget.samples": 6 * 2048}, 3),
    "halfcheetah-td3": (REPLAY, 1.5),
    "halfcheetah-sac": (REPLAY, 1.5),
    "cartpole-ppo on jax:": ({"budget.samples": 6 * 2048, "task.name": "jax:CartPole-v1"}, 15),
    "cartpole-jax-ppo": ({"budget.samples": 16 * 2048}, 15),
}
QUIET = {"eval.every": 0, "eval.episodes": 1}
LONG = {"budget.samples": 150 * 2048}  # against rejax


def figures(*command) -> dict:
    return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)


def sb3(python: str, recipe: str, overrides: dict, threads: int = 1, processes: int = 0) -> dict:
    return figures(python, HERE / "peer_sb3.py", recipe, json.dumps(overrides), threads, processes)


def ours(recipe: str, overrides: dict) -> float:
    with tempfile.TemporaryDirectory() as out:
        words = [f"{key}={value}" for key, value in overrides.items()]
        command = [sys.executable, "-m", "covey", "train", recipe, *words, "--out", out]
        subprocess.run(command, capture_output=True, check=True)
        rows = list(RunFolder(out).rows())
    first = next(row for row in rows if row["samples"] >= overrides.get("method.warmup", 1))
    return (rows[-1]["samples"] - first["samples"]) / (rows[-1]["seconds"] - first["seconds"])


def report(name: str, peer: str, pairs: list[tuple[float, float]], target: float) -> None:
    we, they = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    ratios = spread([a / b for a, b in pairs], ".2f")
    print(f"{name}: {we:,.0f} samples/s, {peer} {they:,.0f}; ratio {ratios}, target {target}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--peers", default=".venv-peers/bin/python")
    parser.add_argument("--rejax", default=".venv-rejax/bin/python")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"{cpu_name()}, {CORES} cores; medians of {options.repeats} (least to most)", flush=True)
    for name in options.recipes or CASES:
        overrides, target = CASES[name][0] | QUIET, CASES[name][1]
        recipe = name.split()[0]
        setups = [(1, 0), (CORES, 0), *[(1, 1)] * (name == "hopper-ppo")]
        best = max(setups, key=lambda setup: sb3(options.peers, recipe, overrides, *setup)["rate"])
        pairs = [
            (ours(recipe, overrides), sb3(options.peers, recipe, overrides, *best)["rate"])
            for _ in range(options.repeats)
        ]
        report(name, f"Stable-Baselines3 (threads, processes: {best})", pairs, target)
        if name == "cartpole-jax-ppo":
            tables = json.dumps(validate(loading.override(loading.read(name), LONG)).tables())
            pairs = [
                (ours(name, LONG | QUIET), figures(options.rejax, HERE / "peer_rejax.py", tables)["rate"])
                for _ in range(options.repeats)
            ]
            report(name, "rejax", pairs, 1)


if __name__ == "__main__":
    main()
