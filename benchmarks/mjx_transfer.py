"""Whether a policy trained in MJX keeps its gain in plain Gymnasium.

    python benchmarks/mjx_transfer.py [RECIPE] [key=value ...] [--out DIR]

The first and the last model are scored in MJX by the run's own evaluation, and as ONNX in Gymnasium.
"""

import argparse
import tempfile
import time
from pathlib import Path

from scores import exported_score

import covey
from covey.recipe.loading import parse_overrides
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    name = next((word for word in options.words if "=" not in word), "hopper-mjx-ars")
    overrides = parse_overrides(word for word in options.words if "=" in word)
    print(cpu_name(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        out, started = options.out or Path(scratch, "run"), time.perf_counter()
        keep_first = {"checkpoint.keep_every": 10**6}
        run = RunFolder(covey.train(name, overrides | keep_first, out=out, progress=False))
        first, *_, last = run.rows()
        print(
            f"{name}: {last['samples']:,} samples, {last['seconds']:.0f} s of training, "
            f"{time.perf_counter() - started:.0f} s in all"
        )
        for row in (first, last):
            theirs = exported_score(out, step=row["step"])
            print(f"step {row['step']}: {row['eval/reward']:,.0f} in MJX, {theirs:,.0f} in Gymnasium")


if __name__ == "__main__":
    main()
