"""What ES with plain noise teaches SmolLM2-135M on held-out problems, from the first step to the last.

    python benchmarks/language_scores.py [CASE ...] [key=value ...] [--out DIR]

The gsm8k case reads the hub, unless task.train and task.test name files. With --out, runs that are there
already are continued, not repeated.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path

import covey
from covey.recipe.loading import parse_overrides
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

# Overrides of concision-lora-es.
CASES = {
    **{f"seed-{seed}": f"method.sigma=0.022 seed={seed}" for seed in range(3)},
    "lowrank-es": "method.name=lowrank-es budget.steps=16 eval.every=0",
    "full-es": "method.name=full-es budget.steps=8 eval.every=0",
    "alphabet-sort": "task.name=alphabet-sort task.tags=false task.max_turns=2 task.max_names=1 "
    "task.sort_by=first task.max_tokens=14 method.sigma=0.032 method.lr=0.045 budget.steps=18 eval.every=0",
    "gsm8k": "task.name=gsm8k task.max_lines=2 task.marked=false task.max_tokens=128 method.population=12 "
    "method.sigma=0.015 method.lr=0.015 budget.steps=12 eval.every=0 eval.episodes=128",
}


def rewards(run: RunFolder, step: int) -> list[float]:
    return [json.loads(line)["reward"] for line in run.transcript(step).read_text().splitlines()]


def measure(case: str, overrides: dict, out: Path) -> None:
    started = time.monotonic()
    overrides = parse_overrides(CASES[case].split()) | overrides
    run = RunFolder(covey.train("concision-lora-es", overrides, out=out / case, progress=False))
    first, *_, last = run.rows()
    gains = [new - old for old, new in zip(rewards(run, 0), rewards(run, last["step"]), strict=True)]
    keys = ("eval/reward", "eval/exact", "eval/length")
    changes = (f"{key} {first[key]:.3g} to {last[key]:.3g}" for key in keys)
    print(
        f"{case}: {', '.join(changes)}; paired gain {statistics.mean(gains):.3f} "
        f"± {statistics.stdev(gains) / math.sqrt(len(gains)):.3f} on {len(gains)} problems; "
        f"{last['step']} steps, {last['seconds']:.0f} s of training, "
        f"{time.monotonic() - started:.0f} s in all",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    overrides = parse_overrides(word for word in options.words if "=" in word)
    print(cpu_name())
    with tempfile.TemporaryDirectory() as scratch:
        for case in [word for word in options.words if "=" not in word] or CASES:
            measure(case, overrides, options.out or Path(scratch))


if __name__ == "__main__":
    main()
