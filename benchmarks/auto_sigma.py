"""method.sigma = "auto" against the best of a five-point grid, each with the lr that goes with it.

    python benchmarks/auto_sigma.py [CASE ...] [--seeds N] [--out DIR]

Every run takes the same steps, and the probe comes on top. A gain is from the first evaluation to the last.
Nothing is timed, so other work may run beside it. With --out, it goes on where it stopped.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from covey.reports import runs
from covey.reports.groups import compare

CONTROL = "0.003,0.01,0.03,0.1,0.3"
CASES = {
    "hopper": ("hopper-ars budget.steps=50", CONTROL),
    "halfcheetah": ("halfcheetah-ars budget.steps=30 method.population=16", CONTROL),
    "swimmer": ("swimmer-ars budget.steps=20", "0.01,0.03,0.1,0.3,1"),
    "concision": ("concision-lora-es budget.steps=10", "0.0055,0.011,0.022,0.044,0.088"),
}


def measure(case: str, seeds: int, out: Path) -> None:
    words, grid = CASES[case]
    words += f" method.sigma=auto,{grid} method.lr=auto eval.every=0 seed={','.join(map(str, range(seeds)))}"
    sweep = [sys.executable, "-m", "covey", "sweep", *words.split(), "compute.workers=1", "--out", out / case]
    subprocess.run(sweep, check=True, stdout=subprocess.DEVNULL)
    (comparison,) = compare(runs.read([out / case]))
    groups = {group.settings["method.sigma"]: group for group in comparison.groups}
    gains = {sigma: x.mean("eval/reward") - x.mean("eval/reward", before=True) for sigma, x in groups.items()}
    print(f"{case}: " + ", ".join(f"{sigma} gains {gain:.4g}" for sigma, gain in gains.items()))
    auto, probes = gains.pop("auto"), [run.probe for run in groups["auto"].runs]
    cost = statistics.fmean(x["probe/samples"] / (x["samples"] - x["probe/samples"]) for x in probes)
    print(
        f"  auto chose {[probe['probe/sigma'] for probe in probes]}, and gained "
        f"{auto / max(gains.values()):.0%} of the best (target 80%), "
        f"for the samples of {cost:.1f} first steps (target 5)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases or CASES:
            measure(case, options.seeds, options.out or Path(scratch))


if __name__ == "__main__":
    main()
