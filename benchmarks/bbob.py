"""Counts, not timings: the targets that `maximize` and its peers reach on COCO's suites, in 10 dimensions.

    python benchmarks/bbob.py [bbob] [bbob-mixint] [--instances 1-5] [--solvers NAME ...]

Each suite has 24 functions. Each instance of a function has COCO's 51 targets, from 100 to 1e-8 above its
optimum. Every solver first evaluates COCO's initial solution, starts there with a sigma of a fifth of each
variable's range, and restarts until the budget is spent. The peers restart from random points, as COCO's
examples do. No solver is given bounds on bbob, where they only cost evaluations.
The peers are listed in peers-bbob.txt. Settings were chosen on the instances from 71 on.
"""

import argparse
import logging
import re
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import cma
import cmaes
import cocoex
import numpy as np

import covey

SIZE, RESTARTS = 10, 20
TARGETS = np.logspace(2, -8, 51)
BUDGETS = {"bbob": 50_000, "bbob-mixint": 20_000}  # evaluations
INSTANCES = {"bbob": "1-5", "bbob-mixint": "1-3"}
GROUPS = {"f1-5": (1, 5), "f6-9": (6, 9), "f10-14": (10, 14), "f15-19": (15, 19), "f20-24": (20, 24)}


class Finished(Exception):
    """The budget is spent, or the last target is reached."""


class Cost:
    """One instance of a function, which ends the search by raising."""

    def __init__(self, problem, budget: int) -> None:
        self.problem, self.budget = problem, budget
        self.x0, self.low, self.high = problem.initial_solution, problem.lower_bounds, problem.upper_bounds
        self.sigma = (self.high - self.low) / 5
        self.integers = list(range(problem.number_of_integer_variables))
        self.seed = 1000 * problem.id_function + problem.id_instance
        self._random = np.random.default_rng(self.seed)

    def __call__(self, x: np.ndarray) -> float:
        if self.problem.evaluations >= self.budget or self.problem.final_target_hit:
            raise Finished
        return float(self.problem(x))

    def start(self) -> np.ndarray:
        if not self.problem.evaluations:
            self(self.x0)
            return self.x0.astype(float)
        return self.low + (self.high - self.low) * self._random.uniform(0.1, 0.9, SIZE)


def with_covey(cost: Cost) -> None:
    mixed = {"integers": cost.integers, "bounds": (cost.low, cost.high)} if cost.integers else {}
    covey.maximize(lambda x: -cost(x), cost.x0, sigma=cost.sigma, seed=cost.seed, restarts=RESTARTS, **mixed)


def with_pycma(cost: Cost, bipop: bool) -> None:
    options = {"seed": cost.seed, "verbose": -9, "CMA_stds": cost.sigma}
    if cost.integers:
        options |= {"integer_variables": cost.integers, "bounds": [cost.low, cost.high]}
    cma.fmin2(cost, cost.start, 1, options, restarts=RESTARTS, bipop=bipop)


def with_margin(cost: Cost) -> None:
    bounds, steps = np.stack([cost.low, cost.high], axis=1), np.isin(range(SIZE), cost.integers) * 1.0
    population = None
    for restart in range(cost.budget):
        search = cmaes.CMAwM(
            cost.start(),
            1.0,
            bounds,
            steps,
            seed=cost.seed + 100_000 * restart,
            population_size=population,
            cov=np.diag(cost.sigma**2),
        )
        while not search.should_stop():
            asked = [search.ask() for _ in range(search.population_size)]
            search.tell([(raw, cost(point)) for point, raw in asked])
        population = 2 * search.population_size


SOLVERS = {
    "bbob": {
        "covey": with_covey,
        "pycma-ipop": partial(with_pycma, bipop=False),
        "pycma-bipop": partial(with_pycma, bipop=True),
    },
    "bbob-mixint": {
        "covey": with_covey,
        "cmaes-margin-ipop": with_margin,
        "pycma-ipop": partial(with_pycma, bipop=False),
    },
}


def targets_reached(solver, problem, budget: int) -> int:
    with tempfile.TemporaryDirectory() as folder:  # COCO tells the optimum only in its log
        problem.observe_with(cocoex.Observer("bbob", f"outer_folder: {folder} result_folder: log"))
        with suppress(Finished):
            solver(Cost(problem, budget))
        best = problem.best_observed_fvalue1
        problem.free()
        log = next(Path(folder).rglob("*.dat")).read_text()
    return int((best - float(re.search(r"Fopt \((.+?)\)", log)[1]) <= TARGETS).sum())


def compare(name: str, instances: str, chosen: list[str] | None) -> None:
    print(f"\n{name}, instances {instances}, {BUDGETS[name]:,} evaluations each")
    print(f"| Solver | {' | '.join(GROUPS)} | Targets | Share | Covey's ratio |\n|---|{'---|' * 8}")
    totals = {}
    for label, solver in SOLVERS[name].items():
        if chosen and label not in chosen:
            continue
        suite = cocoex.Suite(name, f"instances: {instances}", f"dimensions: {SIZE}")
        reached = np.array([targets_reached(solver, suite[i], BUDGETS[name]) for i in range(len(suite))])
        groups = [reached.reshape(24, -1)[first - 1 : last].sum() for first, last in GROUPS.values()]
        totals[label] = total = reached.sum()
        ratio = f"{totals['covey'] / total:.3f}" if "covey" in totals else ""
        cells = [label, *groups, total, f"{reached.mean() / len(TARGETS):.1%}", ratio]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(SOLVERS))
    parser.add_argument("--instances")
    parser.add_argument("--solvers", nargs="+")
    options = parser.parse_args()
    cocoex.log_level("warning")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for name in options.suites or SOLVERS:
        compare(name, options.instances or INSTANCES[name], options.solvers)


if __name__ == "__main__":
    main()
