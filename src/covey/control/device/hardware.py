"""Finding the devices that compiled programs run on."""

import logging
import os
from contextlib import suppress
from typing import Any

import jax
import loky

from covey.errors import UsageError
from covey.recipe.settings import ComputeSettings
from covey.system import memory, nvidia

XLA_FLAGS = {
    # Without these two, XLA kills the process when one core's episodes take a minute longer than another's.
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": "1000000",
    "--xla_cpu_collective_call_terminate_timeout_seconds": "1000000",
    # A loop that touches fewer bytes than this becomes one kernel, which can halve a small policy's time.
    "--xla_backend_extra_options": "xla_cpu_small_while_loop_byte_threshold=100000",
}
_NO_DEVICE = "JAX has no such device here. Leave it out. `covey doctor` shows what this machine has."

log = logging.getLogger(__name__)


def find_devices(compute: ComputeSettings) -> list[Any]:
    cores = compute.workers or loky.cpu_count()
    _split_cpu(max(cores, loky.cpu_count()))
    # JAX would take three quarters of a GPU for the first small array, even if nothing else runs there.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    kind, _, index = compute.device.partition(":")
    try:
        devices = jax.local_devices(backend=None if kind == "auto" else kind)
    except RuntimeError:
        raise UsageError(f'compute.device = "{compute.device}", but {why_no_cuda() or _NO_DEVICE}') from None
    if index and int(index) >= len(devices):
        raise UsageError(f'compute.device = "{compute.device}", but the last GPU is cuda:{len(devices) - 1}.')
    config: Any = jax.config
    if devices[0].platform != "cpu" and config.jax_default_matmul_precision is None:
        # A GPU's default keeps 10 bits of a product's inputs, so a score would differ from the export's.
        config.update("jax_default_matmul_precision", "highest")
    elif kind == "auto" and devices[0].platform == "cpu" and (fault := why_no_cuda()):
        log.warning(f"JAX runs on the CPU, because {fault}")
    return [devices[int(index)]] if index else devices[: cores if devices[0].platform == "cpu" else None]


def why_no_cuda() -> str | None:
    """Say why JAX cannot use this machine's NVIDIA GPU, and the way out. Return None if it has none."""
    if not nvidia.visible() or "cuda" not in os.environ.get("JAX_PLATFORMS", "cuda"):
        return None
    if built := nvidia.jax_cuda():
        return nvidia.too_old_for("JAX", built)
    return "JAX is installed without CUDA. Run: pip install 'covey[cuda]'"


def _split_cpu(cores: int) -> None:
    """Make each core a device, because XLA runs a loop of small operations on a single core.

    This works only before JAX starts, and never overrides a setting of the user's.
    """
    config: Any = jax.config
    flags = os.environ.get("XLA_FLAGS", "")
    added = [f"{name}={value}" for name, value in XLA_FLAGS.items() if name not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()
    if config.jax_num_cpu_devices < 1 and "device_count" not in flags:
        with suppress(RuntimeError):
            config.update("jax_num_cpu_devices", cores)


def memory_of(device: Any) -> int:
    return memory.total() if device.platform == "cpu" else int(device.memory_stats()["bytes_limit"])
