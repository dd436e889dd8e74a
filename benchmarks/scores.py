"""What the shipped recipes reach, scored by plain Gymnasium and onnxruntime on the exported policy.

    python benchmarks/scores.py [RECIPE ...] [key=value ...] [--seeds N] [--out DIR]

The scoring episodes are neither trained on nor those of the run's own evaluations. With --out, runs that
are there already are continued, not repeated.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import covey
from covey.control.policy.onnx_export import to_onnx
from covey.recipe.loading import parse_overrides
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

TARGETS = {"hopper-ars": 3000, "halfcheetah-ars": 3500}  # on at least two of three seeds
SEEDS = range(5_000_000, 5_000_020)


def score(task: str, onnx: bytes) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    policy, env, totals = onnxruntime.InferenceSession(onnx, options), gymnasium.make(task), []
    for seed in SEEDS:
        (observation, _), total, over = env.reset(seed=seed), 0.0, False
        while not over:
            (actions,) = policy.run(["action"], {"observation": observation[None].astype(np.float32)})
            observation, reward, terminated, truncated, _ = env.step(actions[0])
            total, over = total + reward, terminated or truncated
        totals.append(total)
    return statistics.mean(totals)


def measure(name: str, overrides: dict, out: Path) -> float:
    run = RunFolder(covey.train(name, overrides, out=out, progress=False))
    first, *_, last = run.rows()
    reward = score(run.recipe().task.name.removeprefix("gym:"), to_onnx(covey.load(out)))
    print(
        f"{name}, seed {overrides['seed']}: {reward:,.0f} in Gymnasium "
        f"(own evaluation {first['eval/reward']:,.0f} to {last['eval/reward']:,.0f}), "
        f"{last['samples'] / 1e6:.2f}M samples, {last['seconds']:.0f} s",
        flush=True,
    )
    return reward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    overrides = parse_overrides(word for word in options.words if "=" in word)
    print(cpu_name(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [word for word in options.words if "=" not in word] or TARGETS:
            rewards = [
                measure(name, overrides | {"seed": seed}, Path(options.out or scratch, f"{name}-{seed}"))
                for seed in range(options.seeds)
            ]
            if name in TARGETS:
                passed = sum(reward > TARGETS[name] for reward in rewards)
                print(f"{name}: {passed} of {len(rewards)} seeds pass {TARGETS[name]:,}")


if __name__ == "__main__":
    main()
