"""MJX's models and data on MuJoCo Warp, whose kernels are written for NVIDIA GPUs.

Warp keeps the contacts of a whole batch in one buffer, which has no axis of episodes. So a state leaves out
Warp's own arrays, which every step computes anew.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def prepared(model: Any) -> Any:
    """Return a model that MJX can trace whatever its sensors.

    MJX passes two masks of sensor types as 32 bits, which most sensors overflow. The masks only save work, so
    they are set to say that no type is sure to be there, and that any may be.
    """
    masks = {"_impl.sensor_plain_types": 0, "_impl.sensor_maybe_plain_types": ~0}
    # Warp would also print a warning at each step of a model that limits its solver's iterations on purpose.
    return model.tree_replace(masks | {"opt._impl.warn_overflow": _full_buffers()})


def refilled(blank: Any) -> Any:
    """Return data whose large arrays of one value are made by the program, and are not constants in it."""

    def remade(leaf: Any) -> Any:
        array = np.asarray(leaf)
        is_uniform = array.size > 1 and (array == array.flat[0]).all()
        return jnp.full(array.shape, array.flat[0]) if is_uniform else jnp.asarray(array)

    return jax.tree.map(remade, blank)


def overflowed(data: Any) -> Any:
    """Return whether Warp has had to drop any contact or constraint, so that the step is wrong."""
    return data._impl.overflow & _full_buffers() != 0


def _full_buffers() -> int:
    from mujoco.mjx.third_party.mujoco_warp import OverflowType  # late, because Warp may not be installed

    return sum(OverflowType[name].value for name in ("NEFC", "NJMAX_NNZ", "BROADPHASE", "NARROWPHASE", "CCD"))
