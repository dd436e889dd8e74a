"""ES with plain noise, DAPO and both together on concision, by the clock; and ES on a quantized model.

    python benchmarks/language_methods.py [CASE ...] [key=value ...] [--seeds N] [--out DIR]

Run nothing beside it. A score is the last step's, on held-out problems, and its error is over the seeds.
With --out, runs that are there already are not repeated.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from language_scores import paired_gains, with_error

import covey
from covey.run import checkpoint
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

CLOCK = "budget.minutes=5 budget.steps=1000000"
CASES = {
    "lora-es": f"concision-lora-es method.sigma=0.022 {CLOCK}",
    "lowrank-es": f"concision-lora-es method.name=lowrank-es method.lr=0.024 {CLOCK}",
    "dapo": f"concision-dapo {CLOCK}",
    "joint": f"concision-joint method.strategy.sigma=0.022 {CLOCK}",
    "int8": "concision-quantized-es method.sigma=0.7 budget.steps=8 budget.minutes=60",
    "int4": "concision-quantized-es model.quantize=int4 budget.steps=6 budget.minutes=60",
}
COLUMNS = ("step", "eval/length", "eval/truncated", "eval/kl", "samples")


def trained(words: list[str], out: Path) -> RunFolder:
    """Train in a process of its own, and write its peak memory beside the run."""
    if not out.with_suffix(".peak").exists():
        command = [sys.executable, "-m", "covey", "train", *words, "eval.every=0", "--out", str(out)]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed")
        out.with_suffix(".peak").write_text(str(usage.ru_maxrss / 1024))
    return RunFolder(out)


def memory(run: RunFolder) -> str:
    model = covey.load(run.path)
    network = model.load_network(torch.device("cpu"))
    floats = 4 * sum(x.numel() for x in network.module.parameters())
    residual = sum(x.nbytes for x in checkpoint.load_state(run.choose()).values())
    return (
        f"the model takes {network.bytes() / 2**20:.0f} MiB, {network.bytes() / floats:.1%} of float32 "
        f"(target 45%), and the residual {residual / 2**20:.0f} MiB"
    )


def measure(case: str, words: list[str], seeds: int, out: Path) -> None:
    runs = [trained([*CASES[case].split(), *words, f"seed={x}"], out / f"{case}-{x}") for x in range(seeds)]
    firsts, lasts = zip(*((rows[0], rows[-1]) for rows in (list(run.rows()) for run in runs)), strict=True)
    peak = max(float(run.path.with_suffix(".peak").read_text()) for run in runs)
    means = ", ".join(f"{key} {statistics.fmean(row[key] for row in lasts):.5g}" for key in COLUMNS)
    score = with_error([row["eval/reward"] for row in lasts])
    print(f"{case}: {firsts[0]['eval/reward']:.3f} to {score}; {means}; peak {peak:,.0f} MiB")
    for run, last in zip(runs, lasts, strict=True):
        gains = paired_gains(run)
        print(f"  {run.path.name}: {last['eval/reward']:.3f}, paired gain {with_error(gains)}", flush=True)
    if case.startswith("int"):
        print(f"  {memory(runs[0])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    overrides = [word for word in options.words if "=" in word]
    print(cpu_name())
    with tempfile.TemporaryDirectory() as scratch:
        for case in [word for word in options.words if "=" not in word] or CASES:
            measure(case, overrides, options.seeds, options.out or Path(scratch))


if __name__ == "__main__":
    main()
