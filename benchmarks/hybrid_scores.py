"""What the hybrids reach, beside their parts alone and beside a population without selection.

    python benchmarks/hybrid_scores.py [pendulum|hopper|selection ...] [--out DIR]

A score is the last step's evaluation, not the best. With --out, runs that are there already are not repeated.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from rl_scores import SEEDS, last, listed

from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run.folder import RunFolder

FIXED = {"method.updates": 500}
# Nearly all of these rates are too low to learn in the budget, and most of the discounts too short-sighted.
POOR = {"method.search.lr": [1e-6, 1e-3], "method.search.discount": [0.5, 0.99]}
SELECTION = {
    "cartpole": ("cartpole", {"budget.steps": 15, "method.interval": 1}),
    "hopper": ("hopper", {"budget.steps": 60, "method.interval": 3}),
    "pendulum": ("cartpole", {"task.name": "jax:Pendulum-v1", "budget.steps": 300, "method.interval": 10}),
}
RULES = {"none": ("pbt", {"method.selection": False}), "pbt": ("pbt", {}), "pbt-cso": ("pbt-cso", {})}


def alone(recipe: str, part: str) -> dict:
    """A hybrid's part as a recipe of its own, with the same settings, policy and budget."""
    tables = validate(loading.read(recipe)).tables()
    population = {"population": tables["method"]["population"]} if part == "strategy" else {}
    return tables | {"method": tables["method"][part] | population}


def arms() -> dict[str, dict[str, tuple]]:
    return {
        "pendulum": {name: (f"pendulum-{name}", {}) for name in ("erl", "cem-rl")},
        "hopper": {
            "ga": (alone("hopper-erl", "strategy"), {}),
            "cem": (alone("hopper-cem-rl", "strategy"), {}),
            "td3": (alone("hopper-erl", "learner"), {}),
            "erl": ("hopper-erl", {}),
            "erl, fixed": ("hopper-erl", FIXED),
            "cem-rl": ("hopper-cem-rl", {}),
            "cem-rl, fixed": ("hopper-cem-rl", FIXED),
        },
        "selection": {
            f"{task}, {rule}": (f"{recipe}-{method}", POOR | length | switch)
            for task, (recipe, length) in SELECTION.items()
            for rule, (method, switch) in RULES.items()
        },
    }


def scores(name: str, recipe: str | dict, overrides: dict, out: Path) -> None:
    folders = [out / f"{name.replace(', ', '-')}-{seed}" for seed in SEEDS]
    rows = [last(recipe, overrides | {"seed": seed}, to) for seed, to in zip(SEEDS, folders, strict=True)]
    samples = statistics.median(row["samples"] for row in rows)
    line = f"{name}: {listed([row['eval/reward'] for row in rows])}, {samples:,} samples"
    if fitness := [key for key in rows[0] if key.endswith("/fitness")]:
        means = [statistics.fmean(row[key] for key in fitness) for row in rows]
        line += f"; the members' mean {listed(means)}"
    if "train/rl_elite_rate" in rows[0]:
        updates = [sum(row.get("train/updates", 0) for row in RunFolder(to).rows()) for to in folders]
        rate = statistics.median(row["train/rl_elite_rate"] for row in rows)
        line += f", {statistics.median(updates):,} updates; {rate:.0%} of RL's actors became elites"
    print(line, flush=True)


def main() -> None:
    groups = arms()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(groups)}; by default all")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for group in options.names or groups:
            for name, arm in groups[group].items():
                scores(f"{group}, {name}", *arm, options.out or Path(scratch))


if __name__ == "__main__":
    main()
