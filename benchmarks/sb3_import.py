"""What ES and PPO add to policies that Stable-Baselines3 trained briefly. Run it with the peers' Python.

    python benchmarks/sb3_import.py [CASE ...] [--seeds N ...] --out DIR

Every score is the mean of the same 32 episodes. Covey has its default settings, and a budget of samples.
"""

import argparse
from pathlib import Path

import gymnasium
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import covey
from covey.run.folder import RunFolder

EPISODES = 32
SAMPLES = {"auto-es": 600_000, "ppo": 100_000}
# The algorithm and its settings, the task, whether it is behind VecNormalize, and the samples that it gets.
CASES = {
    "sac-pendulum": (sb3.SAC, {"learning_rate": 1e-3}, "Pendulum-v1", False, 3000),
    "ppo-hopper": (sb3.PPO, {}, "Hopper-v5", False, 50_000),
    "ppo-hopper-normalized": (sb3.PPO, {}, "Hopper-v5", True, 100_000),
}


def trained(case: str, seed: int, path: Path) -> float:
    """Train and save a policy, and return what it scores in Stable-Baselines3."""
    algorithm, settings, task, is_normalized, samples = CASES[case]
    env = make_vec_env(task, seed=seed)
    env = VecNormalize(env) if is_normalized else env
    model = algorithm("MlpPolicy", env, seed=seed, **settings).learn(samples)
    model.save(path / "model.zip")
    if is_normalized:
        env.save(path / "vecnormalize.pkl")
    plain, total = gymnasium.make(task), 0.0
    for episode in range(EPISODES):
        (observation, _), over = plain.reset(seed=episode), False
        while not over:
            seen = env.normalize_obs(observation) if is_normalized else observation
            observation, reward, terminated, truncated, _ = plain.step(
                model.predict(seen, deterministic=True)[0]
            )
            total, over = total + reward, terminated or truncated
    return total / EPISODES


def continued(case: str, seed: int, path: Path, method: str) -> str:
    recipe = {
        "seed": seed,
        "task.name": f"gym:{CASES[case][2]}",
        "model.init": str(path / "model.zip"),
        "method.name": method,
        "budget.samples": SAMPLES[method],
        "eval.episodes": EPISODES,
        "compute.workers": 1,
    }
    rows = RunFolder(covey.train(recipe, out=path / method, progress=False)).rows()
    scores = [row["eval/reward"] for row in rows if "eval/reward" in row]
    return f"{method} from {scores[0]:,.1f} to {scores[-1]:,.1f} (lowest {min(scores):,.1f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    for seed in options.seeds:
        for case in options.cases:
            (path := options.out / f"{case}-{seed}").mkdir(parents=True)
            own = trained(case, seed, path)
            results = "; ".join(continued(case, seed, path, method) for method in SAMPLES)
            print(f"{case}, seed {seed}: Stable-Baselines3 {own:,.1f}; {results}", flush=True)
