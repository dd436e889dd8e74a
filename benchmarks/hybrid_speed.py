"""Seconds for a step of PBT against its members in turn, and for CEM-RL and PBT against EvoRL.

    python benchmarks/hybrid_speed.py [members|cem-rl|pbt ...] [--evorl PYTHON]

Each measurement is a process of its own, and the sides take turns. Start-up, compilation, the first two
generations or selections and evaluation are left out on both sides. EvoRL gets the quicker of its setups.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from rl_speed import HERE, QUIET, figures
from speed import CORES, spread

from covey.recipe import loading
from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

MEMBERS, WARM_UP, STEPS = 32, 2, 5
SHIPPED = {key: x for key, x in loading.read("cartpole-pbt")["method"]["learner"].items() if key != "name"}
LEARNERS = {"cartpole-pbt": SHIPPED, "PPO's defaults": {"envs": 8, "rollout": 256, "epochs": 10, "batch": 64}}
UPDATES, BATCH, ROUNDS, EPISODES = 200, 256, 3, 4


def ours(settings: dict, steps: int = STEPS, rounds: int = 1) -> float:
    """The median time of `rounds` steps together."""
    with tempfile.TemporaryDirectory() as out:
        settings = settings | QUIET | {"budget.steps": (WARM_UP + steps) * rounds}
        words = [f"{key}={value}" for key, value in settings.items()]
        subprocess.run(
            [sys.executable, "-m", "covey", "train", *words, "--out", out], capture_output=True, check=True
        )
        seconds = [row["seconds"] for row in RunFolder(out).rows()]
    return float(np.median(np.diff(seconds[::rounds])[WARM_UP:]))


def under(prefix: str, settings: dict) -> dict:
    return {f"{prefix}.{key}": value for key, value in settings.items()}


def population(learner: dict, interval: int) -> dict:
    own = {"name": "pbt", "population": MEMBERS, "interval": interval, "episodes": EPISODES}
    return {"task.name": "jax:CartPole-v1"} | under("method", own | under("learner", learner))


def report(name: str, peer: str, pairs: list[tuple[float, float]], target: float) -> None:
    we, they = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = spread([b / a for a, b in pairs], ".2f")
    print(f"{name}: {we:.3f} s, {peer} {they:.3f} s; {ratios} times as fast, target {target}", flush=True)


def members(_: str, repeats: int) -> None:
    for name, learner in LEARNERS.items():
        alone = {"task.name": "jax:CartPole-v1", "method.name": "ppo"} | under("method", learner)
        together = population(learner, interval=1000)
        pairs = [(ours(together), MEMBERS * ours(alone, MEMBERS * STEPS)) for _ in range(repeats)]
        report(f"{MEMBERS} members with {name}", "in turn", pairs, 2)


def evorl(python: str, method: str, settings: dict) -> float:
    return figures(python, HERE / "peer_evorl.py", method, json.dumps(settings | {"steps": STEPS}))["seconds"]


def cem_rl(python: str, repeats: int) -> None:
    for width in (64, 256):
        hidden = [width, width]
        # EvoRL's critics learn from a whole batch under each actor.
        own = {"name": "cem-rl", "updates": UPDATES, "member_batch": BATCH}
        own |= under("learner", {"batch": BATCH, "critic": hidden})
        we = {"task.name": "jax:Pendulum-v1", "model.hidden": hidden} | under("method", own)
        they = {"updates": UPDATES, "batch": BATCH, "hidden": hidden}
        pairs = [(ours(we), evorl(python, "cem-rl", they)) for _ in range(repeats)]
        report(f"cem-rl, {width} x {width}", "EvoRL", pairs, 1)


def pbt(python: str, repeats: int) -> None:
    # As EvoRL's, though Covey's members also clip their gradients.
    we = population(SHIPPED | {"scale_rewards": "false"}, ROUNDS)
    we |= {"model.normalize": "false", "method.search.lr": [1e-5, 1e-2]}
    they = SHIPPED | {"population": MEMBERS, "rounds": ROUNDS, "episodes": EPISODES}
    devices = min((1, CORES), key=lambda count: evorl(python, "pbt", they | {"devices": count}))
    pairs = [
        (ours(we, rounds=ROUNDS), evorl(python, "pbt", they | {"devices": devices})) for _ in range(repeats)
    ]
    report(f"pbt, {ROUNDS} steps and a selection", f"EvoRL on {devices} devices", pairs, 1)


def main() -> None:
    cases = {"members": members, "cem-rl": cem_rl, "pbt": pbt}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(cases)}; by default all")
    parser.add_argument("--evorl", default=".venv-evorl/bin/python")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"{cpu_name()}, {CORES} cores; medians of {options.repeats} (least to most)", flush=True)
    for name in options.names or cases:
        cases[name](options.evorl, options.repeats)


if __name__ == "__main__":
    main()
