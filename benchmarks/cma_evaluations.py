"""Counts, not timings: CMA-ES against pycma, and every strategy with its defaults.

    python benchmarks/cma_evaluations.py [pycma] [sphere] [cartpole]

pycma: evaluations until a value is within 1e-8 of the optimum, from the same x0, sigma and population. A
seed that ends in Rosenbrock's local optimum counts as infinitely many.
sphere: steps until the best value is 1% of that at x0, and the best value when the search ends.
cartpole: steps and samples until the mean of 32 evaluation episodes is 475, Gymnasium's threshold.
"""

import argparse
import math
import statistics
import tempfile

import cma
import numpy as np

import covey
from covey import catalog
from covey.run.folder import RunFolder

SIZE, SIGMA, TARGET, RATIO = 20, 0.5, 1e-8, 1.15
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, SIZE)))[0]


def sphere(x: np.ndarray) -> np.ndarray:
    return (x**2).sum(axis=-1)


def rotated_ellipsoid(x: np.ndarray) -> np.ndarray:
    return (x @ ROTATION) ** 2 @ np.logspace(0, 6, SIZE)


def rosenbrock(x: np.ndarray) -> np.ndarray:
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(axis=-1)


def with_covey(cost, x0: np.ndarray, seed: int) -> float:
    optimizer = covey.Optimizer(x0, "cma-es", SIGMA, seed=seed)
    while not optimizer.result.stop:
        optimizer.tell(-cost(optimizer.ask()))
        if -optimizer.result.fitness <= TARGET:
            return optimizer.result.evaluations
    return math.inf


def with_pycma(cost, x0: np.ndarray, seed: int) -> float:
    population = len(covey.Optimizer(x0).ask())
    search = cma.CMAEvolutionStrategy(x0, SIGMA, {"seed": seed + 1, "popsize": population, "verbose": -9})
    while not search.stop():
        points = search.ask()
        search.tell(points, cost(np.array(points)).tolist())
        if search.best.f <= TARGET:
            return search.countevals
    return math.inf


def against_pycma() -> None:
    print(f"{SIZE} dimensions, pycma {cma.__version__}, median of 11 seeds. The target is {RATIO} or less.")
    print("| Function | cma-es | pycma | Ratio | Seeds that got there |\n|---|---|---|---|---|")
    starts = [np.random.default_rng(seed).uniform(-1, 1, SIZE) for seed in range(11)]
    for cost in (sphere, rotated_ellipsoid, rosenbrock):
        counts = [[run(cost, x0, seed) for seed, x0 in enumerate(starts)] for run in (with_covey, with_pycma)]
        ours, theirs = map(statistics.median, counts)
        reached = " and ".join(str(sum(map(math.isfinite, each))) for each in counts)
        print(f"| {cost.__name__} | {ours:,} | {theirs:,} | {ours / theirs:.2f} | {reached} |", flush=True)


def on_sphere(method: str, seed: int) -> tuple[str, ...]:
    x0, history = np.ones(SIZE), []
    end = covey.maximize(lambda x: -sphere(x), x0, method, seed=seed, batched=True, callback=history.append)
    solved = next((result for result in history if -result.fitness <= sphere(x0) / 100), None)
    counts = (f"{solved.steps:,}", f"{solved.evaluations:,}") if solved else ("never", "never")
    return *counts, f"{-end.fitness:.0e}"


def on_cartpole(method: str, seed: int) -> tuple[str, ...]:
    recipe = {"task.name": "gym:CartPole-v1", "method.name": method, "seed": seed, "eval.every": 1}
    recipe |= {"budget": {"reward": 475, "steps": 200}, "compute.workers": 1}
    with tempfile.TemporaryDirectory() as out:
        *_, last = RunFolder(covey.train(recipe, out=out, progress=False)).rows()
    return f"{last['step']:,}", f"{last['samples']:,}", f"{last['eval/reward']:.0f}"


def with_defaults(measure, *columns: str) -> None:
    print(f"\n| Seeds 0 / 1 / 2 | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for method in catalog.STRATEGIES:
        cells = map(" / ".join, zip(*(measure(method, seed) for seed in range(3)), strict=True))
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = {
        "pycma": against_pycma,
        "sphere": lambda: with_defaults(on_sphere, "Steps on the sphere", "Evaluations", "Value at the end"),
        "cartpole": lambda: with_defaults(on_cartpole, "Steps on CartPole", "Samples", "Reward"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
