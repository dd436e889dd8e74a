"""The diagnostics on real tasks: each fault is named within 10 steps, and the shipped recipes stay quiet.

    python benchmarks/diagnostics.py [faults|shipped|RECIPE ...] [--steps N]

Nothing is timed. The recipes that need a GPU are left out.
"""

import argparse
import logging
import tempfile

import covey
from covey.recipe import loading
from covey.run.folder import RunFolder

FAULTS = [
    ("sigma too small", "hopper-ars method.sigma=0.0005 method.lr=auto"),
    ("sigma too large", "hopper-ars method.sigma=3 method.lr=auto"),
    ("lr too large", "hopper-ars method.lr=1"),
    ("sigma too small", "concision-lora-es method.sigma=0.0022 method.lr=auto budget.steps=3"),
    ("sigma too large", "concision-lora-es method.sigma=0.22 method.lr=auto budget.steps=1"),
    ("lr too large", "concision-lora-es method.lr=0.35 budget.steps=5"),
    ("replies truncated", "concision-lora-es task.max_tokens=8 budget.steps=1"),
]


def findings(words: str, steps: int) -> dict[str, int]:
    name, *overrides = words.split()
    with tempfile.TemporaryDirectory() as out:
        changes = {"budget.steps": steps} | loading.parse_overrides(overrides)
        index = RunFolder(covey.train(name, changes, out=out, progress=False)).index()
    return {finding.fault: finding.step for finding in index.findings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["faults", "shipped"])
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    logging.getLogger("covey").setLevel(logging.ERROR)
    for fault, words in FAULTS if "faults" in options.names else ():
        found = findings(words, 10)
        print(f"{'named' if fault in found else 'MISSED'} {fault} in {words}: {found}", flush=True)
    for name, path in loading.shipped().items():
        if name in options.names or ("shipped" in options.names and "For a GPU" not in path.read_text()):
            print(f"{name}: {findings(name, options.steps) or 'quiet'}", flush=True)


if __name__ == "__main__":
    main()
