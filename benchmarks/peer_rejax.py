"""rejax's PPO on gymnax's CartPole, for rl_speed.py. Prints its figures as JSON.

    python benchmarks/peer_rejax.py RECIPE_AS_JSON

The whole run is one compiled call, with no evaluation in it.
"""

import json
import sys
import time

import jax
from rejax import PPO


def main(recipe: dict) -> None:
    method, model, samples = recipe["method"], recipe["model"], recipe["budget"]["samples"]
    learner = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"hidden_layer_sizes": model["hidden"], "activation": model["activation"]},
        num_envs=method["envs"],
        num_steps=method["rollout"],
        num_epochs=method["epochs"],
        num_minibatches=method["envs"] * method["rollout"] // method["batch"],
        learning_rate=method["lr"],
        max_grad_norm=method["max_grad_norm"],
        ent_coef=method["entropy"],
        normalize_observations=model["normalize"],
        normalize_rewards=method["scale_rewards"],
        total_timesteps=samples,
        eval_freq=samples,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    key, started = jax.random.PRNGKey(recipe["seed"]), time.perf_counter()
    train = jax.jit(learner.train).lower(key).compile()
    compiled = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    rate = int(state.global_step) / (time.perf_counter() - compiled)
    print(json.dumps({"rate": rate, "compile": compiled - started}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
