"""How much quicker `maximize` is with workers, on a function that takes 50 ms of CPU.

    python benchmarks/maximize_workers.py [--workers 2] [--steps 60] [--repeats 3]

Each call is timed whole, in a new process, so the time includes compiling and starting the workers. The
search is the default CMA-ES in 10 dimensions, with a population of 10. The target for two workers is 1.8.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import covey

SECONDS = 0.05


def f(x: np.ndarray) -> float:
    end = time.thread_time() + SECONDS
    while time.thread_time() < end:
        pass
    return -((x - 0.5) ** 2).sum()


def timed(workers: int, steps: int) -> tuple[float, tuple]:
    maximize = covey.maximize  # this imports JAX
    start = time.perf_counter()
    result = maximize(f, np.zeros(10), sigma=0.3, steps=steps, workers=workers)
    return time.perf_counter() - start, (*result.x, *result.mean, result.fitness, result.evaluations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--workers", 2), ("--steps", 60), ("--repeats", 3)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    print(f"| Seconds with 1 worker | With {options.workers} | Ratio | Same result |\n|---|---|---|---|")
    ratios = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for _ in range(options.repeats):
            (one, expected), (many, found) = (
                fresh.submit(timed, workers, options.steps).result() for workers in (1, options.workers)
            )
            ratios.append(one / many)
            print(f"| {one:.1f} | {many:.1f} | {ratios[-1]:.2f} | {found == expected} |", flush=True)
    print(f"The median ratio is {statistics.median(ratios):.2f}.")


if __name__ == "__main__":
    main()
