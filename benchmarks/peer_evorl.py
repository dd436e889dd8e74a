"""EvoRL's CEM-RL on gymnax's Pendulum, and its PBT around PPO on CartPole. Prints its figures as JSON.

    python benchmarks/peer_evorl.py cem-rl|pbt SETTINGS_AS_JSON

Only the compiled training step runs: no recorder, no checkpoint, and no episodes but those it selects on.
`samples` includes those episodes. `updates` counts the shared critic's for CEM-RL, and all members' for PBT.
"""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
from omegaconf import OmegaConf

CEM_RL = {"population": 10, "learners": 5, "elites": 5, "hidden": [256, 256], "batch": 256, "delay": 2}
PBT = {"population": 32, "hidden": [64, 64]}
WARM_UP = 2
SHARD_MAP = jax.shard_map

# A workflow, the samples in a step given that step's metrics, and the updates in a step.
Peer = tuple[Any, Callable[[Any], float], int]


def shard_map(*args: Any, check_rep: bool = True, **kwargs: Any) -> Callable:
    """EvoRL's PBT passes `check_rep`, which `jax.shard_map` knows only as `check_vma`."""
    return SHARD_MAP(*args, **{"check_vma": check_rep, **kwargs})


def shared(env: str, limit: int) -> dict:
    return {
        "env": {"env_type": "gymnax", "env_name": env, "max_episode_steps": limit},
        "checkpoint": {"enable": False},
        "optimizer": {"lr": 3e-4, "grad_clip_norm": 0},
        "discount": 0.99,
        "normalize_obs": False,
        "num_eval_envs": 1,
    }


def networks(hidden: list[int]) -> dict:
    return {"actor_hidden_layer_sizes": hidden, "critic_hidden_layer_sizes": hidden}


def cem_rl(settings: dict) -> Peer:
    from evorl.algorithms.erl.cemrl_td3.cemrl import CEMRLWorkflow

    settings = CEM_RL | settings
    if settings.get("devices", 1) != 1:
        sys.exit("EvoRL's CEM-RL runs on one device only.")
    if settings["updates"] % settings["delay"]:
        sys.exit("`updates` must be a multiple of `delay`.")
    config = shared("Pendulum-v1", 200) | {
        "agent_network": networks(settings["hidden"]) | {"norm_layer_type": "none", "num_critics": 2},
        "pop_size": settings["population"],
        "num_learning_offspring": settings["learners"],
        "num_elites": settings["elites"],
        # One batch for each learner: the critic's step is on `learners * batch` samples.
        "batch_size": settings["batch"],
        # What EvoRL counts here is actor updates, each after `delay` of the critic's.
        "num_rl_updates_per_iter": settings["updates"] // settings["delay"],
        "actor_update_interval": settings["delay"],
        # An untimed first generation fills the buffer: EvoRL's random filling fails on gymnax's Pendulum.
        "warmup_iters": 1,
        "random_timesteps": 0,
        # Each step copies the buffer, so it is no larger than this run fills.
        "replay_buffer_capacity": settings["population"] * 200 * (WARM_UP + settings["steps"]),
        "num_envs": 1,
        "episodes_for_fitness": 1,
        "fitness_with_exploration": False,
        "exploration_epsilon": 0.1,
        "policy_noise": 0.2,
        "clip_policy_noise": 0.5,
        "tau": 0.005,
        "critics_in_actor_loss": "first",
        "cov_eps": {"init": 1e-2, "final": 1e-5, "decay": 1e-3},
        "weighted_update": True,
        "rank_weight_shift": 1.0,
        "mirror_sampling": False,
    }
    workflow = CEMRLWorkflow.build_from_config(OmegaConf.create(config))
    return workflow, lambda metrics: float(metrics.pop_episode_lengths.sum()), settings["updates"]


def pbt(settings: dict) -> Peer:
    from evorl.algorithms.meta.pbt import PBTWorkflow
    from evorl.networks import make_policy_network, make_v_network

    settings = PBT | settings
    hidden, episodes, rollout = settings["hidden"], settings["episodes"], settings["rollout"]
    if settings["population"] % jax.device_count():
        sys.exit("`population` must be a multiple of `devices`.")
    if settings["envs"] * rollout % settings["batch"]:
        sys.exit("`envs * rollout` must be a multiple of `batch`.")
    member = shared("CartPole-v1", 500) | {
        "workflow_cls": "evorl.algorithms.ppo.PPOWorkflow",
        "agent_network": networks(hidden) | {"policy_obs_key": "", "value_obs_key": ""},
        "num_envs": settings["envs"],
        "rollout_length": rollout,
        "reuse_rollout_epochs": settings["epochs"],
        "minibatch_size": settings["batch"],
        "num_eval_envs": episodes,
        "eval_episodes": episodes,
        "clip_epsilon": 0.2,
        "gae_lambda": 0.95,
        "gae_horizon": 0,
        "normalize_gae": True,
        "loss_weights": {"actor_loss": 1.0, "critic_loss": 0.5, "actor_entropy": -0.01},
    }
    config = shared("CartPole-v1", 500) | {
        "target_workflow": member,
        "pop_size": settings["population"],
        "workflow_steps_per_iter": settings["rounds"],
        "warmup_steps": 0,
        "top_ratio": 0.2,
        "bottom_ratio": 0.2,
        "search_space": {"lr": {"low": 1e-5, "high": 1e-2}},
        "perturb_factor": {"lr": 0.2},
    }
    workflow = PBTWorkflow.build_from_config(OmegaConf.create(config))
    # Its PPO has no setting for the activation, and builds ReLU networks.
    ppo = workflow.workflow
    ppo.agent = ppo.agent.replace(
        policy_network=make_policy_network(ppo.env.action_space.n, hidden, activation=jax.nn.tanh),
        value_network=make_v_network(hidden, activation=jax.nn.tanh),
    )
    ppo.evaluator = ppo.evaluator.replace(action_fn=ppo.agent.evaluate_actions)
    trained = settings["population"] * settings["rounds"] * settings["envs"] * rollout
    updates = trained // settings["batch"] * settings["epochs"]
    return workflow, lambda metrics: trained + episodes * float(metrics.pop_episode_lengths.sum()), updates


def main(method: str, settings: dict) -> None:
    # Both must precede the import of EvoRL, which starts the backend and binds `shard_map`.
    jax.config.update("jax_num_cpu_devices", settings.get("devices", 1))
    jax.shard_map = shard_map
    with contextlib.redirect_stdout(sys.stderr):  # MJX, which EvoRL imports, prints notices.
        workflow, count, updates = {"cem-rl": cem_rl, "pbt": pbt}[method](settings)
    state = jax.block_until_ready(workflow.init(jax.random.PRNGKey(settings.get("seed", 0))))
    started = time.perf_counter()
    step = type(workflow).step.lower(workflow, state).compile()
    compiling = time.perf_counter() - started
    for _ in range(WARM_UP):
        _, state = jax.block_until_ready(step(state))
    seconds, samples = [], []
    for _ in range(settings["steps"]):
        started = time.perf_counter()
        metrics, state = jax.block_until_ready(step(state))
        seconds.append(time.perf_counter() - started)
        samples.append(count(metrics))
    figures = {"seconds": statistics.median(seconds), "compile": compiling}
    print(json.dumps(figures | {"samples": round(statistics.median(samples)), "updates": updates}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
