"""Opens a device task, on MuJoCo Warp if that suits the task and the device, and works there."""

import logging
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey import catalog
from covey.control.device import episodes
from covey.control.envs.batched import EnvInfo
from covey.control.envs.jax_env import JaxEnv
from covey.control.jax_envs.registry import open_environment
from covey.errors import UsageError
from covey.recipe.settings import ComputeSettings, EnvironmentSettings

log = logging.getLogger(__name__)


class Opened(NamedTuple):
    env: JaxEnv
    description: EnvInfo
    files: list[Path]
    on_warp: bool


def open_task(task: EnvironmentSettings, compute: ComputeSettings, device: Any, batch: int) -> Opened:
    """`batch` is the most episodes that will run at once on the device."""
    choice = (
        task.args.get("impl", compute.physics) if task.name.startswith("playground:") else compute.physics
    )
    if not task.name.startswith(("mjx:", "playground:")):
        choice = "jax"
    if choice == "warp":
        catalog.require("MuJoCo Warp needs", "cuda", "warp")
    if choice == "warp" or (choice == "auto" and suits_warp(device)):
        try:
            with redirect_stdout(sys.stderr):  # Warp names its devices and kernels on stdout
                opened = Opened(*open_environment(task, batch), on_warp=True)
                _take_a_step(opened)
            return opened
        except Exception as error:  # a model, a compiler and a driver each fail in their own ways
            cause = str(error).strip()[:300]
            plain = Opened(*open_environment(task), on_warp=False)  # this raises if the fault is the task's
            if choice == "warp":
                raise UsageError(
                    f'MuJoCo Warp cannot run this task: {cause}\nSet compute.physics = "jax".'
                ) from None
            log.warning(f"MJX runs on JAX, which is slower on a GPU, because MuJoCo Warp failed: {cause}")
            return plain
    return Opened(*open_environment(task), on_warp=False)


def suits_warp(device: Any) -> bool:
    return device.platform == "gpu" and find_spec("warp") is not None


def _take_a_step(opened: Opened) -> None:
    """Warp compiles its kernels when they first run, so this also keeps that out of the run's clock."""
    env, description = opened.env, opened.description
    actions = jnp.zeros((2, *description.actions.shape), np.float32)
    step = jax.jit(lambda seeds: episodes.step(env, description, episodes.start(env, seeds), actions)[1])
    step(np.arange(2, dtype=np.uint32)).block_until_ready()
