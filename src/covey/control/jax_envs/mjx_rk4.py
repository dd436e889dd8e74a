"""MuJoCo's RK4 step as a loop over its stages. MJX unrolls them, and so compiles the dynamics four times."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

# For each stage: its weight in the step, and how far into the step the next stage looks.
_STAGES = np.array([[1 / 6, 1 / 2], [1 / 3, 1 / 2], [1 / 3, 1], [1 / 6, 1]], np.float32)
_FIRST_ROTATION = {int(mujoco.mjtJoint.mjJNT_FREE): 3, int(mujoco.mjtJoint.mjJNT_BALL): 0}


def applies(model: Any) -> bool:
    """Return whether `step` can be used. Sensors and actuator dynamics treat the first stage specially."""
    return bool(model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4 and not (model.nsensor or model.na))


def step(model: Any, start: Any) -> Any:
    dt, still = model.opt.timestep, jnp.zeros_like(start.qvel)
    undamped = model.tree_replace({"opt.disableflags": model.opt.disableflags | mjx.DisableBit.EULERDAMP})

    def moved(data: Any, rate: Any, acceleration: Any) -> Any:
        # An Euler step without acceleration only moves the positions, quaternions included.
        qpos = mjx.euler(undamped, start.replace(qvel=rate, qacc=still)).qpos
        return data.replace(qpos=qpos, qvel=start.qvel + dt * acceleration, qacc_warmstart=data.qacc)

    def stage(carry: Any, numbers: Any) -> tuple[Any, None]:
        (data, turned, mean_rate, mean_acceleration), (weight, ahead) = carry, numbers
        data = mjx.forward(model, data)
        rate = _rate(model, data.qvel, turned)
        means = mean_rate + weight * rate, mean_acceleration + weight * data.qacc
        return (moved(data, ahead * rate, ahead * data.qacc), dt * ahead * rate, *means), None

    (data, _, rate, acceleration), _ = jax.lax.scan(stage, (start, still, still, still), _STAGES)
    return moved(data, rate, acceleration).replace(time=start.time + dt, qacc=acceleration)


def _rate(model: Any, velocity: Any, turned: Any) -> Any:
    """Convert each angular velocity to the rate of the rotation vector (Munthe-Kaas 1999)."""
    for kind, address in zip(model.jnt_type.tolist(), model.jnt_dofadr.tolist(), strict=True):
        if kind in _FIRST_ROTATION:
            axes = slice(first := address + _FIRST_ROTATION[kind], first + 3)
            once = jnp.cross(turned[axes], velocity[axes])
            velocity = velocity.at[axes].add(once / 2 + jnp.cross(turned[axes], once) / 12)
    return velocity
