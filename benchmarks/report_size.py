"""The time and size of a report of 30 runs of 10,000 steps.

    python benchmarks/report_size.py [--repeats N]

The runs are one real run, its rows repeated with noise, as 3 settings of 10 seeds, 10 of 3 and 30 of one.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed import spread

import covey
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

RUNS, STEPS = 30, 10_000


def lengthened(real: Path, out: Path, seed: int, lr: float) -> None:
    rows, copy = RunFolder(real).logged(), RunFolder(shutil.copytree(real, out))
    recipe = copy.recipe_file.read_text().replace("seed = 0", f"seed = {seed}", 1)
    copy.recipe_file.write_text(
        recipe.replace("lr = 0.03", f"lr = {lr}").replace("steps = 20", f"steps = {STEPS}")
    )
    with copy.metrics_file.open("w") as file:
        for step in range(STEPS + 1):
            row = rows[step and 11 + (step - 1) % 10]
            noisy = {
                key: x * random.uniform(0.5, 1.5) if isinstance(x, float) else x for key, x in row.items()
            }
            print(json.dumps(noisy | {"step": step, "seconds": step / 3, "samples": step * 5000}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print(cpu_name())
    with tempfile.TemporaryDirectory() as scratch:
        real = covey.train("hopper-ars", {"budget.steps": 20}, out=Path(scratch, "real"), progress=False)
        for seeds in (10, 3, 1):
            folder, page, seconds = Path(scratch, str(seeds)), Path(scratch, "report.html"), []
            for number in range(RUNS):
                lengthened(real, folder / str(number), number % seeds, (1 + number // seeds) / 100)
            for _ in range(repeats):
                started = time.perf_counter()
                report = [sys.executable, "-m", "covey", "report", folder, "--out", page]
                subprocess.run(report, check=True, stdout=subprocess.DEVNULL)
                seconds.append(time.perf_counter() - started)
            size = page.stat().st_size / 1e6
            print(
                f"{RUNS // seeds} settings: {spread(seconds, '.1f')} s (target 10), {size:.1f} MB (target 15)"
            )


if __name__ == "__main__":
    main()
