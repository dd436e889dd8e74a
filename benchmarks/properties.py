"""What ES is chosen for: it learns the same when reward comes late, and when actions are held for longer.

    python benchmarks/properties.py [--out DIR] [--plot FILE]

Every run is halfcheetah-openes on episodes of 6 simulated seconds. With --out, runs that are there already
are continued, not repeated.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import covey
from covey.run.folder import RunFolder

SEEDS, STEPS, PHYSICS_STEPS = (0, 1, 2), 100, 600


def skipping(skip: int) -> dict:
    return {"frame_skip": skip, "max_episode_steps": PHYSICS_STEPS // skip}


DELAYED = {
    "task.name": f"{Path(__file__).with_name('altered.py')}:Delayed",
    "task.args": {"name": "HalfCheetah-v5", **skipping(4)},
}


def curves(out: Path, overrides: dict, scale: int = 1) -> np.ndarray:
    """Evaluation rewards [seeds, evaluations]. A step's reward is a rate, so `scale` is the step's length."""
    overrides = overrides | {"budget.steps": STEPS, "eval.every": 10, "eval.episodes": 8}
    runs = (
        covey.train("halfcheetah-openes", overrides | {"seed": seed}, out=out / str(seed), progress=False)
        for seed in SEEDS
    )
    rewards = [[row["eval/reward"] for row in RunFolder(run).rows() if "eval/reward" in row] for run in runs]
    return scale * np.array(rewards)


def draw(axes, title: str, lines: dict[str, np.ndarray], styles: tuple[str, ...]) -> None:
    for (label, rewards), style in zip(lines.items(), styles, strict=True):
        steps = np.linspace(0, STEPS, rewards.shape[1])
        (line,) = axes.plot(steps, rewards.mean(axis=0), style, label=label)
        axes.fill_between(steps, rewards.min(axis=0), rewards.max(axis=0), color=line.get_color(), alpha=0.15)
        print(f"{label}: {rewards[:, 0].mean():.0f} to {rewards[:, -1].round().tolist()}", flush=True)
    axes.set(title=title, xlabel="Generations")
    axes.legend()
    axes.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--plot", default="docs/images/properties.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        skips = {k: curves(out / f"skip-{k}", {"task.args": skipping(k)}, k) for k in (1, 2, 3, 4, 20)}
        delays = {"At every step": skips[4], "At the last step": curves(out / "late", DELAYED, 4)}
    figure = Figure((11, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3, sharey=True)
    draw(left, "When the reward is paid", delays, ("-", "o"))
    for axes, title, shown in ((middle, "Frame skips", (1, 2, 3, 4)), (right, "Long holds", (4, 20))):
        draw(axes, title, {f"Skip {k} ({10 * k} ms)": skips[k] for k in shown}, ("-",) * len(shown))
    left.set_ylabel("Evaluation reward")
    figure.savefig(options.plot, dpi=110)
    print(f"Delay changes an evaluation by at most {abs(np.subtract(*delays.values())).max():.2g}")


if __name__ == "__main__":
    main()
