"""A report's aggregates against rliable's on the same scores, and how often their intervals hold the truth.

    python benchmarks/report_aggregates.py [RUN ...] [--peers PYTHON]

The scores are drawn at random, and are also those of any runs that are named. They go through run folders and
the CSV, as a user's do. PYTHON needs peers-rliable.txt.

rliable's median is over tasks, of each task's mean. So for the median, each seed is given to it as a task.
"""

import argparse
import csv
import json
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

import covey
from covey.reports import aggregates, output
from covey.run.folder import RunFolder

DRAWS = {
    "normal": lambda rng, count: rng.normal(100, 30, count),
    "skewed": lambda rng, count: rng.lognormal(3, 1, count),
    "a third fail": lambda rng, count: rng.normal(np.where(rng.random(count) < 1 / 3, -80, 215), 10),
}
SEEDS, TRIALS = (3, 5, 10, 20), 1000


def drawn_runs(folder: Path) -> Path:
    """Copy one real run for each drawn score. Each set of scores gets a learning rate of its own."""
    recipe = {"task": {"name": "gym:CartPole-v1"}, "method": {"name": "ars", "lr": 0.01}}
    real = RunFolder(covey.train(recipe, {"budget.steps": 1}, out=folder / "real", progress=False))
    (first, last), rng = real.logged(), np.random.default_rng(0)
    sets = [draw(rng, count) for draw in DRAWS.values() for count in SEEDS]
    for number, scores in enumerate(sets, 1):
        for seed, score in enumerate(scores):
            copy = RunFolder(shutil.copytree(real.path, folder / "drawn" / f"{number}-{seed}"))
            text = real.recipe_file.read_text().replace("seed = 0", f"seed = {seed}", 1)
            copy.recipe_file.write_text(text.replace("lr = 0.01", f"lr = {number}"))
            copy.metrics_file.write_text(
                f"{json.dumps(first)}\n{json.dumps(last | {'eval/reward': score})}\n"
            )
    return folder / "drawn"


def table(runs: list[Path], out: Path) -> list[dict[str, str]]:
    output.write(runs, out)
    with out.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def against_rliable(runs: list[Path], folder: Path, peers: str) -> None:
    groups, scores = table(runs, folder / "groups.csv"), defaultdict(list)
    for row in table(runs, folder / "seeds.csv"):
        if row["counted"] == "True":
            scores[row["task"], row["settings"]].append(float(row["reward"]))
    sets = [scores[row["task"], row["settings"]] for row in groups]
    words = [peers, Path(__file__).with_name("peer_rliable.py")]
    peer = subprocess.run(words, input=json.dumps(sets), text=True, check=True, stdout=subprocess.PIPE)
    values, ends, noise = [], [], []
    for row, theirs in zip(groups, json.loads(peer.stdout), strict=True):
        for name, (value, interval, again) in theirs.items():
            values.append(abs(float(row[name]) / value - 1))
            if row.get(f"{name}_low") and (width := interval[1] - interval[0]):
                ours = [float(row[f"{name}_{end}"]) for end in ("low", "high")]
                ends += [*abs(np.subtract(ours, interval)) / width]
                noise += [*abs(np.subtract(again, interval)) / width]
    print(f"{len(values)} means, medians and IQMs differ by at most {max(values):.1e} (target 1e-12)")
    for name, gaps in (("Covey", ends), ("rliable with another seed", noise)):
        print(
            f"{name}: {len(gaps)} interval ends differ from rliable's by {np.mean(gaps):.2%} of the width "
            f"on average, and by at most {max(gaps):.2%}"
        )


def coverage() -> None:
    """Print how often an interval holds the true value, with too few seeds as well."""
    rng = np.random.default_rng(1)
    with mock.patch.multiple(aggregates, ENOUGH_SEEDS=2, RESAMPLES=2000):
        for kind, draw in DRAWS.items():
            population = np.sort(draw(rng, 10**6))
            truths = {"IQM": population[250_000:750_000].mean(), "median": np.median(population)}
            shares = defaultdict(list)
            for count in SEEDS:
                scores = rng.choice(population, (count, TRIALS))
                found = {
                    "IQM": aggregates.interquartile_mean(scores, 2000),
                    "median": aggregates.median(scores),
                }
                for name, (_, low, high) in found.items():
                    shares[name].append(f"{np.mean((low <= truths[name]) & (truths[name] <= high)):.0%}")
            print(f"{kind}, {SEEDS} seeds: " + "; ".join(f"{x} {', '.join(y)}" for x, y in shares.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--peers", default=".venv-rliable/bin/python")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        against_rliable([drawn_runs(Path(scratch)), *options.runs], Path(scratch), options.peers)
    coverage()


if __name__ == "__main__":
    main()
