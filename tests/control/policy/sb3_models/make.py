"""Writes the models in this folder with Stable-Baselines3 and sb3-contrib, and the actions that they take.

    PYTHONPATH=tests python tests/control/policy/sb3_models/make.py

The weights are random and large, so that every layer, clip and squash shows in the actions. They are drawn
again until the actions vary.
"""

import json
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from sb3_spaces import Spaces

HERE = Path(__file__).parent
SDE = {"use_sde": True}


class Own(FlattenExtractor):
    """It has no method, since cloudpickle would store that with the path of this file."""


# The algorithm, the task or the arguments of `Spaces`, policy_kwargs, other arguments, and VecNormalize's.
MODELS = {
    "ppo": (sb3.PPO, "Pendulum-v1", {"net_arch": {"pi": [6, 5], "vf": [2]}}, {}, None),
    "ppo_normalized": (sb3.PPO, ("box", "box"), {"activation_fn": nn.ReLU}, {}, {"clip_obs": 1.5}),
    "ppo_rewards_only": (sb3.PPO, ("box", "box"), {"net_arch": []}, {}, {"norm_obs": False}),
    "ppo_sde": (sb3.PPO, ("box", "box"), {"squash_output": True, "activation_fn": nn.ELU}, SDE, None),
    "ppo_dict": (sb3.PPO, ("dict", "binary"), {"activation_fn": nn.SiLU}, {}, {"norm_obs_keys": ["z", "a"]}),
    "a2c": (sb3.A2C, ("multi", "multi"), {"activation_fn": nn.LeakyReLU}, {}, None),
    "sac": (sb3.SAC, "Pendulum-v1", {}, {}, None),
    "sac_sde": (sb3.SAC, ("box", "box"), {}, SDE, None),
    "sac_normalized": (sb3.SAC, ("open", "box"), {}, {}, {}),
    "td3": (sb3.TD3, ("double", "box"), {"net_arch": [3] * 7, "activation_fn": nn.Tanh}, {}, {}),
    "ddpg": (sb3.DDPG, ("box", "box"), {}, {}, {}),
    "dqn": (sb3.DQN, ("discrete", "discrete"), {}, {}, None),
    "trpo": (contrib.TRPO, ("binary", "discrete"), {}, {}, None),
    "tqc": (contrib.TQC, ("box", "box"), {"n_quantiles": 3, "clip_mean": 0.5}, SDE, None),
    "qrdqn": (contrib.QRDQN, ("box", "discrete"), {"n_quantiles": 4}, {}, None),
    "maskable": (contrib.MaskablePPO, ("box", "discrete", True), {}, {}, {}),
}
REFUSED = {
    "gelu": (sb3.PPO, ("box", "box"), {"activation_fn": nn.GELU}, {}, None),
    "extractor": (sb3.PPO, ("box", "box"), {"features_extractor_class": Own}, {}, None),
    "lstm": (contrib.RecurrentPPO, ("box", "box"), {"lstm_hidden_size": 2}, {}, None),
    "image": (sb3.PPO, ("image", "discrete"), {"net_arch": []}, {}, None),
}


def saved(name, algorithm, task, options, arguments, normalized):
    env = DummyVecEnv([lambda: gymnasium.make(task) if isinstance(task, str) else Spaces(*task)])
    if normalized is not None:
        env = VecNormalize(env, **normalized)
    kind = {"ppo_dict": "MultiInputPolicy", "lstm": "MlpLstmPolicy"}.get(name, "MlpPolicy")
    if issubclass(algorithm, sb3.common.on_policy_algorithm.OnPolicyAlgorithm):
        arguments = arguments | {"n_steps": 64}
    model = algorithm(kind, env, policy_kwargs={"net_arch": [6]} | options, seed=0, **arguments).learn(64)
    while True:
        with torch.no_grad():
            for weights in model.policy.parameters():
                weights.normal_(0, 0.7)
        if name in REFUSED or len({str(x) for _, x in expected(model, env, task)["pairs"]}) > 2:
            break
    if hasattr(model.policy, "optimizer"):  # its moments would triple the size of the file
        model.policy.optimizer.state.clear()
    model.save(path := HERE / f"{name}.zip")
    with zipfile.ZipFile(path) as archive:  # compress it, and leave out the description of this machine
        members = {x: archive.read(x) for x in archive.namelist() if x != "system_info.txt"}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, data in members.items():
            archive.writestr(member, data)
    if normalized is not None:
        env.save(HERE / f"{name}_vecnormalize.pkl")
    return model, env


def plain(value):
    return (
        {key: plain(x) for key, x in value.items()} if isinstance(value, dict) else np.array(value).tolist()
    )


def expected(model, env, task):
    """Return twelve observations and their actions, and the reward of an episode that starts from seed 0."""
    own = env.unwrapped.envs[0]
    mask = {"action_masks": own.action_masks()} if isinstance(model, contrib.MaskablePPO) else {}

    def act(observation):
        seen = env.normalize_obs(observation) if isinstance(env, VecNormalize) else observation
        return model.predict(seen, deterministic=True, **mask)[0]

    own.observation_space.seed(1)
    observations = [own.observation_space.sample() for _ in range(12)]
    (observation, _), over, total = own.reset(seed=0), False, 0.0
    while not over:
        observation, reward, terminated, truncated, _ = own.step(act(observation))
        total, over = total + float(reward), terminated or truncated
    pairs = [(plain(x), plain(act(x))) for x in observations]
    return {"task": task, "pairs": pairs, "mask": plain(mask).get("action_masks"), "reward": total}


if __name__ == "__main__":
    for name, case in REFUSED.items():
        saved(name, *case)
    lines = [f'"{name}": {json.dumps(expected(*saved(name, *x), x[1]))}' for name, x in MODELS.items()]
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
