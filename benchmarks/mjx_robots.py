"""Each stock robot in MJX: how far one step lands from Gymnasium's, and what it costs to compile and run.

    python benchmarks/mjx_robots.py [ID ...]

Both take the same random action from each of 640 states that Gymnasium passes through. A step's error is
the largest of |difference| / (1 + |value|) over the observation and the reward. Seconds are CPU seconds.
"""

import sys
from time import process_time

import gymnasium
import jax
import numpy as np

from covey import catalog
from covey.control.jax_envs.registry import open_environment
from covey.recipe.settings import EnvironmentSettings
from covey.run.provenance import cpu_name

BATCH, BATCHES = 32, 20


def transitions(name: str, fields: dict) -> tuple:
    env, rows = gymnasium.make(name), []
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(BATCH * BATCHES):
        state = {field: np.array(getattr(env.unwrapped.data, field), np.float32) for field in fields}
        observation, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        rows.append((state, action, np.append(observation, reward), terminated))
        if terminated or truncated:
            env.reset()
    return jax.tree.map(lambda *column: np.stack(column), *rows)


def measure(name: str) -> None:
    started = process_time()
    env, *_ = open_environment(EnvironmentSettings(name=f"mjx:{name}"))
    opening = process_time() - started
    *inputs, expected, terminated = transitions(name, jax.eval_shape(env.reset, jax.random.key(0)))
    batches = [jax.tree.map(lambda x, i=i: x[i * BATCH :][:BATCH], inputs) for i in range(BATCHES)]

    def step(state, action):
        state, parts, done = env.step(state, action)
        return jax.numpy.append(env.observe(state), sum(parts.values())), done

    started = process_time()
    compiled = jax.jit(jax.vmap(step)).lower(*batches[0]).compile()
    ready = process_time()
    results = [jax.block_until_ready(compiled(*batch)) for batch in batches]
    speed = len(expected) / (process_time() - ready)
    found, done = map(np.concatenate, zip(*results, strict=True))
    errors = (abs(found - expected) / (1 + abs(expected))).max(axis=1)
    print(
        f"{name}: median error {np.median(errors):.0e}, largest {errors.max():.0e}, "
        f"{(errors > 0.01).mean():.0%} over 0.01, {(done != terminated).sum()} endings differ; "
        f"{opening + ready - started:.0f} s to open and compile, {speed:,.0f} steps a second",
        flush=True,
    )


if __name__ == "__main__":
    from mujoco import mjx  # noqa: F401 (or the first robot would be charged for the import)

    print(cpu_name(), flush=True)
    for name in sys.argv[1:] or catalog.STOCK_ROBOTS:
        measure(name)
