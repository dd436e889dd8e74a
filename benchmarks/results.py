"""ES against RL on four MuJoCo tasks in equal time, and then the better ES beside published scores.

    python benchmarks/results.py [TASK ...] [--minutes 5] [--samples 10000000] [--out DIR]

The runs are `covey sweep`s, with as many at a time as there are cores, so the same command goes on
where it stopped. The better ES then runs on, until it passes the published score or has used --samples.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomli_w

from covey import api
from covey.recipe import loading
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

AIMS = {"swimmer": 330, "hopper": 3200, "halfcheetah": 4400, "walker2d": 3000}
ES = ("openes", "ars")
SEEDS = range(3)
PILOT = 0.05  # of the budget
SPEED_UP = 1.2  # of a whole run over its pilot


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "covey", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def sweep(out: Path, recipes: list[str], *budget: str, seeds: range = SEEDS) -> dict[str, list[Path]]:
    settings = *budget, "eval.every=0", "compute.workers=1"
    command("sweep", *recipes, *settings, f"seed={','.join(map(str, seeds))}", "--out", out)
    return {name: [out / f"{name},seed={seed}" for seed in seeds] for name in (Path(x).stem for x in recipes)}


def last(run: Path, key: str) -> float:
    return RunFolder(run).index().row[key]


def paced(out: Path, recipes: list[str], minutes: float) -> list[str]:
    """The recipes, with schedules that end about when the time does on this machine.

    A run stops there: with no updates, its policy would only stay as it is.
    """
    for name, pilots in sweep(out, recipes, f"budget.minutes={PILOT * minutes}", seeds=SEEDS[:2]).items():
        rate = SPEED_UP * statistics.mean(last(run, "step") / last(run, "seconds") for run in pilots)
        steps = round(60 * minutes * rate)
        tables = loading.override(loading.read(name), {"method.lr_schedule.steps": steps})
        tables["budget"] = {"minutes": minutes, "steps": steps}
        (out / f"{name}.toml").write_text(tomli_w.dumps(tables))
    return [str(out / f"{name}.toml") for name in recipes]


def show(label: str, rewards: list[float], runs: list[Path]) -> None:
    samples = ", ".join(f"{last(run, 'samples') / 1e6:.1f}M" for run in runs)
    minutes = ", ".join(f"{last(run, 'seconds') / 60:.1f}" for run in runs)
    seeds = ", ".join(f"{reward:,.0f}" for reward in rewards)
    print(
        f"{label}: {statistics.mean(rewards):,.0f} ({seeds}) in {samples} samples, {minutes} min", flush=True
    )


def compare(runs: dict[str, list[Path]]) -> dict[str, float]:
    rewards = {recipe: [last(run, "eval/reward") for run in some] for recipe, some in runs.items()}
    for recipe, some in runs.items():
        show(recipe, rewards[recipe], some)
    return {recipe: statistics.mean(some) for recipe, some in rewards.items()}


def run_on(run: Path, out: Path, aim: float, samples: int) -> Path:
    if not (on := out / run.name).exists():
        shutil.copytree(run, on)
    command("resume", on, f"budget.samples={samples}", f"budget.reward={aim}", "eval.every=20")
    return on


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    options = parser.parse_args()
    print(cpu_name(), flush=True)
    tasks, out, minutes = options.tasks or list(AIMS), options.out, options.minutes
    runs = sweep(out / "es", [f"{task}-{name}" for task in tasks for name in ES], f"budget.minutes={minutes}")
    means = compare(runs)
    compare(sweep(out / "ppo", paced(out / "pilot", [f"{task}-ppo" for task in tasks], minutes)))
    aims = {max((f"{task}-{name}" for name in ES), key=means.get): AIMS[task] for task in tasks}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        going = {
            recipe: [pool.submit(run_on, run, out / "on", aim, options.samples) for run in runs[recipe]]
            for recipe, aim in aims.items()
        }
    for recipe, futures in going.items():
        ended = [future.result() for future in futures]
        # The runs stopped on their own evaluation, so score them on other episodes.
        fresh = [api.evaluate(run, {"eval.seed": 1}, True, None, None).reward for run in ended]
        show(f"{recipe}, run on (aim {aims[recipe]:,})", fresh, ended)


if __name__ == "__main__":
    main()
