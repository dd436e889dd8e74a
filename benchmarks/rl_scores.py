"""What the RL recipes reach, and ES followed by PPO beside each alone.

    python benchmarks/rl_scores.py [RECIPE|chain ...] [--out DIR] [--peers PYTHON]

A score is the last step's evaluation, not the best. With --out, runs that are there already are not repeated.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

from rl_speed import sb3

import covey
from covey.run.folder import RunFolder

SEEDS = (0, 1, 2)
MORE_SEEDS = {"cartpole-dqn": range(10)}  # DQN is the least steady
# The least median. None: that of Stable-Baselines3.
TARGETS = {
    **dict.fromkeys(("cartpole-ppo", "cartpole-dqn", "cartpole-a2c", "cartpole-jax-ppo"), 475),
    **dict.fromkeys(("pendulum-ddpg", "pendulum-td3", "pendulum-sac"), -200),
    "hopper-ppo": 2000,
    **dict.fromkeys(("halfcheetah-td3", "halfcheetah-sac"), None),
}
MINUTES = 0.4  # of each half of the chain


def last(recipe: str, overrides: dict, out: Path) -> dict:
    *_, row = RunFolder(covey.train(recipe, overrides | {"eval.every": 0}, out=out, progress=False)).rows()
    return row


def listed(scores: list[float]) -> str:
    return f"{', '.join(f'{score:,.0f}' for score in scores)} (median {statistics.median(scores):,.0f})"


def scores(name: str, out: Path, peers: str) -> None:
    rows = [last(name, {"seed": seed}, out / f"{name}-{seed}") for seed in MORE_SEEDS.get(name, SEEDS)]
    print(
        f"{name}, {rows[0]['samples']:,} samples: {listed([row['eval/reward'] for row in rows])}", flush=True
    )
    if TARGETS[name] is not None:
        print(f"  target {TARGETS[name]:,}")
    elif peers:
        print(
            f"  Stable-Baselines3: {listed([sb3(peers, name, {'seed': seed})['reward'] for seed in SEEDS])}"
        )


def chain(out: Path) -> None:
    """This one is by the clock, so run nothing beside it."""
    arms: dict[str, list[dict]] = {}
    for seed in SEEDS:
        half, whole = ({"seed": seed, "budget.minutes": minutes} for minutes in (MINUTES, 2 * MINUTES))
        folder = Path(tempfile.mkdtemp(prefix="chain-", dir=out))
        first = last("halfcheetah-ars", half, folder / "first")
        ppo = {"task.name": "gym:HalfCheetah-v5", "method.name": "ppo"}
        for arm, row in {
            "ars, for half the time": first,
            "then ppo": last(ppo | {"model.init": folder / "first"}, half, folder / "then"),
            "ars alone": last("halfcheetah-ars", whole, shutil.copytree(folder / "first", folder / "ars")),
            "ppo alone": last(ppo, whole, folder / "ppo"),
        }.items():
            arms.setdefault(arm, []).append(row)
    for arm, rows in arms.items():
        samples = statistics.median(row["samples"] for row in rows)
        print(f"{arm}: {listed([row['eval/reward'] for row in rows])}, {samples:,} samples")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TARGETS)} and chain; by default all")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help='"" leaves the peer out')
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        for name in options.names or [*TARGETS, "chain"]:
            chain(out) if name == "chain" else scores(name, out, options.peers)


if __name__ == "__main__":
    main()
