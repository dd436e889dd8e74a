"""What NVIDIA's driver says of this machine's GPUs. Asking it starts neither JAX nor PyTorch on one."""

import os
import re
import subprocess
from importlib.util import find_spec

_SECONDS = 20
_FIRST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


def visible() -> list[str]:
    """Return the GPUs that this process may use, each as CUDA_VISIBLE_DEVICES names it."""
    present = _query("index")
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or not present:
        return present
    return [name for name in re.split(r"\s*,\s*", allowed.strip()) if name and not name.startswith("-")]


def described() -> list[str]:
    return _query("name,memory.total,driver_version")


def jax_cuda() -> str | None:
    """Return the major version of CUDA that the installed JAX can use, if there is one."""
    return next((major for major in reversed(_FIRST_DRIVERS) if find_spec(f"jax_cuda{major}_plugin")), None)


def too_old_for(library: str, cuda: str) -> str | None:
    """If the driver cannot run a library that is built for this version of CUDA, say so, with the way out."""
    major, driver = cuda.partition(".")[0], next(iter(_query("driver_version")), "")
    if not (number := driver.partition(".")[0]).isdecimal() or int(number) >= _FIRST_DRIVERS.get(major, 0):
        return None
    return (
        f"{library} is built for CUDA {major}, which needs NVIDIA's driver {_FIRST_DRIVERS[major]} or later, "
        f"and this machine has {driver}. Update the driver, or install a build for an older CUDA."
    )


def _query(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):  # there is no driver, or no GPU
        return []
    return [line.strip() for line in done.stdout.splitlines() if line.strip()]
