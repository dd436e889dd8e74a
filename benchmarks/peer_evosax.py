"""evosax's Open_ES on Covey's environment functions, for device_speed.py. Prints seconds as JSON.

    python benchmarks/peer_evosax.py TASK MEMBERS HIDDEN GENERATIONS DEVICES

The rollout is a masked scan of fixed length, as in evosax's GymnaxProblem, with no observation statistics.
All generations are one compiled scan, with the population sharded over DEVICES.
"""

import json
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from covey.control.jax_envs import classic


class Mlp(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        for width in self.widths[:-1]:
            x = nn.tanh(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1], kernel_init=nn.initializers.orthogonal(0.01))(x)


def main(task: str, members: int, hidden: list[int], generations: int, devices: int) -> None:
    jax.config.update("jax_num_cpu_devices", devices)
    from evosax.algorithms import Open_ES  # it starts JAX

    env, key = getattr(classic, task)(), jax.random.key(0)
    discrete = task == "CartPole"
    network = Mlp((*hidden, 2 if discrete else 1))

    def episode(weights, key):
        def step(carry, _):
            state, total, live = carry
            outputs = network.apply(weights, env.observe(state))
            action = outputs.argmax() if discrete else jnp.clip(2 * outputs, -2, 2)
            state, reward, done = env.step(state, action)
            return (state, total + reward * live, live & ~jnp.asarray(done)), None

        return jax.lax.scan(step, (env.reset(key), 0.0, True), length=env.max_episode_steps)[0][1]

    episodes = jax.vmap(episode, (0, None))
    if devices > 1:
        mesh, split = Mesh(np.array(jax.devices()), ("members",)), PartitionSpec("members")
        episodes = jax.shard_map(
            episodes, mesh=mesh, in_specs=(split, PartitionSpec()), out_specs=split, check_vma=False
        )

    first = network.init(key, env.observe(env.reset(key)))
    es = Open_ES(members, first, optimizer=optax.adam(0.01), std_schedule=optax.constant_schedule(0.02))
    settings = es.default_params

    def generation(state, key):
        ask, play, tell = jax.random.split(key, 3)
        population, state = es.ask(ask, state, settings)
        rewards = episodes(population, play)
        return es.tell(tell, population, -rewards, state, settings)[0], rewards.mean()

    arguments = es.init(key, first, settings), jax.random.split(key, generations)
    started = time.perf_counter()
    train = jax.jit(lambda state, keys: jax.lax.scan(generation, state, keys)).lower(*arguments).compile()
    compiled = time.perf_counter()
    _, rewards = jax.block_until_ready(train(*arguments))
    seconds = time.perf_counter() - compiled
    print(json.dumps({"compile": compiled - started, "seconds": seconds, "reward": float(rewards[-1])}))


if __name__ == "__main__":
    main(sys.argv[1], *map(json.loads, sys.argv[2:]))
