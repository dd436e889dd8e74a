"""Small JAX environments whose results are known."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import covey


class Target(covey.JaxEnv):
    """Episodes of uneven length, which pay for an action near 0.5 and emit 1e6 once they have ended."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 12

    def __init__(self, length=0, constant=None, nan_above=None, blind_above=None, offset=0.0):
        self.length, self.constant, self.offset = length, constant, offset
        self.nan_above, self.blind_above = nan_above, blind_above

    def reset(self, key):
        left = self.length or jax.random.randint(key, (), 2, 9)
        return jnp.int32(left), jax.random.normal(key, (2,)) + self.offset

    def observe(self, state):
        return jnp.where(state[0] > 0, state[1], 1e6)

    def step(self, state, action):
        left, place = state
        reward = -((action[0] - 0.5) ** 2) if self.constant is None else self.constant
        if self.nan_above is not None:
            reward = jnp.where(action[0] > self.nan_above, jnp.nan, reward)
        if self.blind_above is not None:
            place = jnp.where(action[0] > self.blind_above, jnp.nan, place)
        parts = {"near": jnp.where(left > 0, reward, 1e6), "bonus": 0.0 if self.constant is not None else 1.0}
        return (left - 1, place + 0.25), parts, left == 1


class Survivor(Target):
    """Paid 0.1 a step, and the action decides when it ends."""

    def step(self, state, action):
        return state, 0.1, action[0] > 0


class Nested(covey.JaxEnv):
    """Name the category that is shown."""

    observation_space = spaces.Dict(
        {
            "a": spaces.Discrete(3, start=5),
            "b": spaces.Tuple([spaces.Box(0, 1, (2, 3)), spaces.Box(0, 1, ())]),
        }
    )
    action_space = spaces.Discrete(3, start=5)
    max_episode_steps = 1

    def reset(self, key):
        return jax.random.randint(key, (), 5, 8)

    def observe(self, state):
        return {"a": state, "b": (jnp.zeros((2, 3)), jnp.ones(()))}

    def step(self, state, action):
        return state, 1.0 * (action == state), False


class Lamp(covey.JaxEnv):
    """Say which half of the picture is lit."""

    observation_space = spaces.Box(0, 255, (8, 8), np.uint8)
    action_space = spaces.Discrete(2)
    max_episode_steps = 2

    def reset(self, key):
        return jax.random.randint(key, (), 0, 2)

    def observe(self, state):
        return jnp.tile(255 * (jnp.arange(8) // 4 == state), (8, 1)).astype(jnp.uint8)

    def step(self, state, action):
        return 1 - state, 1.0 * (action == state), False


class Stuck(Target):
    """Any action but 0 never returns."""

    def step(self, state, action):
        spun = jax.lax.while_loop(lambda x: x != 0, lambda x: -x, action[0])
        return state, spun, True


class Probe(covey.JaxEnv):
    """Two kinds of episode, each with one state, in which the best action earns 1 a step.

    One kind terminates at once. The other meets only the time limit, so its value is 1 / (1 - discount).
    """

    observation_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 5

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(0, 2, (1,))

    def reset(self, key):
        return jax.random.rademacher(key, (1,), jnp.float32)

    def observe(self, state):
        return state

    def step(self, state, action):
        miss = action != 1 if action.ndim == 0 else (action[0] - 0.5) ** 2
        return state, 1.0 - miss, state[0] < 0
