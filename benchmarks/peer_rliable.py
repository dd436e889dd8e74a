"""rliable's aggregates of each list of scores on standard input, for report_aggregates.py.

For each aggregate it prints the value, the interval, and the interval from another seed.
"""

import json
import sys

import numpy as np
from rliable import library, metrics


def aggregates(scores: np.ndarray) -> np.ndarray:
    return np.array(
        [metrics.aggregate_mean(scores), metrics.aggregate_iqm(scores), metrics.aggregate_median(scores.T)]
    )


def estimates(scores: list[float]) -> dict[str, list]:
    intervals, reps = [], 50_000 if len(scores) >= 5 else 10  # Covey gives fewer seeds no interval
    for seed in (0, 1):
        np.random.seed(seed)  # rliable resamples with the global generator
        values, found = library.get_interval_estimates({"": np.array(scores)[:, None]}, aggregates, reps=reps)
        intervals.append(found[""].T.tolist())
    return dict(zip(("mean", "iqm", "median"), zip(values[""], *intervals, strict=True), strict=True))


if __name__ == "__main__":
    json.dump([*map(estimates, json.load(sys.stdin))], sys.stdout)
