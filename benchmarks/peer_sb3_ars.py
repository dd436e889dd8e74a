"""sb3-contrib's ARS on the job that speed.py gives Covey. It runs in the peers' own environment.

python peer_sb3_ars.py TASK MEMBERS WORKERS
"""

import json
import sys
import time
from functools import partial

import torch
from sb3_contrib import ARS
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

SAMPLES = 20_000  # it finishes the generation in which it passes this


def make(task: str) -> VecNormalize:
    torch.set_num_threads(1)  # the fastest for one observation at a time
    env = make_vec_env(task, env_kwargs={"disable_env_checker": True})
    return VecNormalize(env, norm_reward=False)


def main() -> None:
    task, members, workers = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    model = ARS(
        "LinearPolicy",
        make(task),
        n_delta=members // 2,
        n_top=members // 4,
        delta_std=0.025,
        learning_rate=0.01,
        alive_bonus_offset=-1 if task.startswith("Hopper") else 0,
        seed=0,
        device="cpu",
    )
    pool = AsyncEval([partial(make, task)] * workers, model.policy) if workers > 1 else None
    if pool:
        pool.seed(0)  # waits for every worker, so that their start is not timed
    started = time.perf_counter()
    model.learn(SAMPLES, async_eval=pool)
    print(json.dumps({"samples_per_second": model.num_timesteps / (time.perf_counter() - started)}))


if __name__ == "__main__":
    main()
