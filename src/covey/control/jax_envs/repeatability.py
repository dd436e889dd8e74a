"""Checking that a `JaxEnv` is a function of its key and actions.

The environment's Python code runs only while it is traced, so any value that the code draws or remembers
becomes a constant of the program. Two copies of the environment must therefore give the same program. That
test covers even the rarest branches.
"""

from typing import Any

import jax
import numpy as np

from covey.control.envs.jax_env import JaxEnv
from covey.control.envs.spaces import action_space
from covey.errors import UsageError

_STEPS = 8  # an environment that calls back into Python is run for this many steps


def check_repeats(env: JaxEnv, copy: JaxEnv) -> None:
    space = action_space(env.action_space)
    middle = np.clip(0.5, space.low, space.high) if space.low else np.array(space.starts or 0)
    action = np.resize(middle, space.shape).astype(jax.dtypes.canonicalize_dtype(space.dtype))
    lowered = _lowered(env, action)
    if (program := lowered.as_text()) != _lowered(copy, action).as_text():
        raise UsageError(
            "It is not decided by its key and actions: two copies of it compile to different programs. Its "
            "functions run only once, to be compiled, so a draw from np.random or a value that changes on "
            "self is frozen there. Keep what changes in the state, draw from the key that reset is given, "
            "and give any draw in __init__ a fixed seed."
        )
    if "callback" in program:
        compiled = lowered.compile()
        first, second = (jax.tree.leaves(jax.device_get(compiled(action))) for _ in range(2))
        same = (np.allclose(a, b, atol=1e-12, equal_nan=True) for a, b in zip(first, second, strict=True))
        if not all(same):
            raise UsageError(
                "It is not decided by its key and actions: the same episode went differently when it was "
                "played again. A callback must depend only on its arguments. Keep a key in the state, and "
                "draw from that."
            )


def _lowered(env: JaxEnv, action: Any) -> Any:
    def advance(state: Any, action: Any) -> tuple[Any, Any]:
        seen = env.observe(state)
        state, reward, done = env.step(state, action)
        return state, (seen, reward, done)

    def episode(action: Any) -> Any:
        first = env.reset(jax.random.key(0))
        return jax.lax.scan(lambda state, _: advance(state, action), first, length=_STEPS)[1]

    return jax.jit(episode).lower(action)
