"""ES against RL on four MuJoCo tasks in equal time, and then the better ES beside published scores.

    python benchmarks/results.py [TASK ...] [--minutes 5] [--longer 20] [--out DIR]

Each task is a `covey sweep`, with a core for each run, so the same command goes on where it stopped.
The better ES then runs on, until it passes the published score or has trained for --longer minutes.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from covey import api
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

AIMS = {"swimmer": 330, "hopper": 3200, "halfcheetah": 4400, "walker2d": 3000}
SEEDS = range(3)
# The recipes' own schedule ends at a million samples, and would leave the rest of the time unused.
PPO = "method.lr_schedule.steps=1000"


def sweep(out: Path, *words: str) -> None:
    words += (f"seed={','.join(map(str, SEEDS))}", "compute.workers=1", "--out", str(out))
    subprocess.run([sys.executable, "-m", "covey", "sweep", *words], check=True, stdout=subprocess.DEVNULL)


def lasts(out: Path, recipe: str) -> list[dict]:
    return [RunFolder(out / f"{recipe},seed={seed}").pointer().row for seed in SEEDS]


def show(label: str, rewards: list[float], rows: list[dict]) -> None:
    samples = ", ".join(f"{row['samples'] / 1e6:.1f}M" for row in rows)
    minutes = ", ".join(f"{row['seconds'] / 60:.1f}" for row in rows)
    seeds = ", ".join(f"{reward:,.0f}" for reward in rewards)
    print(
        f"{label}: {statistics.mean(rewards):,.0f} ({seeds}) in {samples} samples, {minutes} min", flush=True
    )


def measure(task: str, minutes: float, longer: float, out: Path) -> None:
    means = {}
    for method in ("openes", "ars", "ppo"):
        recipe = f"{task}-{method}"
        sweep(out / recipe, recipe, f"budget.minutes={minutes}", "eval.every=0", *[PPO] * (method == "ppo"))
        rows = lasts(out / recipe, recipe)
        show(recipe, rewards := [row["eval/reward"] for row in rows], rows)
        means[recipe] = statistics.mean(rewards)
    if not longer:
        return
    recipe = max(f"{task}-openes", f"{task}-ars", key=means.get)
    if not (on := out / f"{recipe}-on").exists():
        shutil.copytree(out / recipe, on)
    sweep(on, recipe, f"budget.minutes={longer}", f"budget.reward={AIMS[task]}", "eval.every=20")
    # The runs stopped on their own evaluation, so score them on other episodes.
    runs = [on / f"{recipe},seed={seed}" for seed in SEEDS]
    fresh = [api.evaluate(run, {"eval.seed": 1}, True, None, None).reward for run in runs]
    show(f"{recipe}, run on (aim {AIMS[task]:,})", fresh, lasts(on, recipe))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--longer", type=float, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    options = parser.parse_args()
    print(cpu_name(), flush=True)
    for task in options.tasks or AIMS:
        measure(task, options.minutes, options.longer, options.out / task)


if __name__ == "__main__":
    main()
