"""The seconds of training on one core until a robot's exported policy passes a published score in Gymnasium.

    python benchmarks/time_to_score.py [TASK | RECIPE ...] [--minutes 15] [--seeds N ...] --out DIR

A run trains until its own evaluation passes the aim. Its export is then scored in plain Gymnasium, and if
that falls short, the run goes on. Two runs train at a time, and the same command continues where it stopped.
"""

import argparse
import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from results import AIMS, command, last
from scores import exported_score

from covey.run.provenance import cpu_name

EVERY = {"es": 20, "ars": 5, "openes": 5}  # the steps between evaluations; those of `-es` are far shorter
TARGET = 1 / 3  # of the time of the better of the other two recipes


def seconds(recipe: str, seed: int, minutes: float, out: Path) -> float:
    """Return the time at which the run passed, or infinity if it did not."""
    task, kind = recipe.split("-")
    run, verdict = out / f"{recipe}-{seed}", out / f"{recipe}-{seed}.json"
    if verdict.exists():
        return json.loads(verdict.read_text())
    limit, every = f"budget.minutes={minutes}", EVERY[kind]
    settings = recipe, f"seed={seed}", f"eval.every={every}", "eval.episodes=8", "compute.workers=1"
    while True:
        command("train", *settings, limit, f"budget.reward={AIMS[task]}", "--out", run)
        passed = exported_score(run) >= AIMS[task]
        if passed or last(run, "seconds") >= 60 * minutes:
            verdict.write_text(json.dumps(found := last(run, "seconds") if passed else math.inf))
            return found
        command("train", *settings, limit, f"budget.steps={last(run, 'step') + every}", "--out", run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(AIMS))
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    print(cpu_name(), flush=True)
    recipes = [
        x for name in options.names for x in ([name] if "-" in name else [f"{name}-{y}" for y in EVERY])
    ]
    medians = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            recipe: [
                pool.submit(seconds, recipe, seed, options.minutes, options.out) for seed in options.seeds
            ]
            for recipe in recipes
        }
        for recipe, futures in runs.items():
            times = [future.result() for future in futures]
            medians[recipe] = statistics.median(times)
            print(f"{recipe}: {medians[recipe]:.1f} s ({', '.join(f'{x:.1f}' for x in times)})", flush=True)
    for task in AIMS:
        if f"{task}-es" in medians and (others := [medians[x] for x in medians if x.startswith(task)][1:]):
            share = medians[f"{task}-es"] / min(*others, 60 * options.minutes)
            print(f"{task}: {share:.2f} of the time, or less if no other passed (target {TARGET:.2f})")


if __name__ == "__main__":
    main()
