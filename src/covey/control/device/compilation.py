"""Compiling a function for several devices, with a cache on disk and a check of its memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from covey.control.device.cache import cached
from covey.control.device.hardware import memory_of
from covey.errors import RunError, UsageError
from covey.system import signals

AXIS = "members"
_ADVICE = "Use a smaller compute.chunk, method.population, method.episodes or model.hidden."


class Program:
    """A function that every device runs on the same arguments, compiled once for their shapes.

    The function tells the devices apart by `AXIS`, and must return the same result on each. Alternatively,
    `split` is a pytree of booleans that marks arguments whose first axis is divided among the devices. The
    first axis of every result is then divided too.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        devices: list[Any],
        *arguments: Any,
        advice: str = _ADVICE,
        split: Any = False,
    ) -> None:
        mesh, self._advice = Mesh(np.array(devices), (AXIS,)), advice
        given, made = (jax.tree.map(_spec, marks) for marks in (split, bool(split)))
        inputs, self.sharding = jax.tree.map(partial(NamedSharding, mesh), (given, made))
        self.replicated = NamedSharding(mesh, _spec(False))
        mapped = jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=made, check_vma=False)
        with signals.immediate():
            jitted = jax.jit(mapped, in_shardings=inputs, out_shardings=self.sharding)
            self._compiled = cached(lambda: jitted.lower(*arguments).compile())
        _check_memory(self._compiled.memory_analysis(), devices, advice)

    def __call__(self, *arguments: Any) -> Any:
        try:
            with signals.immediate():
                return jax.block_until_ready(self._compiled(*arguments))
        except (KeyboardInterrupt, SystemExit):
            signals.left_running.set()
            raise
        except jax.errors.JaxRuntimeError as error:
            signals.check()  # a signal inside an environment's callback surfaces as such an error
            hint = self._advice if "RESOURCE_EXHAUSTED" in str(error) else "Check the environment."
            raise RunError(f"The device failed: {str(error)[:2000]}\n{hint}") from None


def _spec(split: bool) -> PartitionSpec:
    return PartitionSpec(AXIS) if split else PartitionSpec()


def one_kernel(function: Callable[..., Any], device: Any, *arguments: Any) -> bool:
    """Return whether XLA compiles the loop in `function` as one kernel.

    With `XLA_FLAGS`, XLA does so for small loops on a CPU.
    """
    with signals.immediate(), jax.default_device(device):
        text = cached(lambda: jax.jit(function).lower(*arguments).compile()).as_text() or ""
    main = text.partition("\nENTRY ")[2]
    return "xla_cpu_small_call" in main and " while(" not in main


def _check_memory(use: Any, devices: list[Any], advice: str) -> None:
    needed = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    needed *= len(devices) if devices[0].platform == "cpu" else 1
    if needed > (total := memory_of(devices[0])):
        raise UsageError(
            f"A step needs {needed / 2**30:,.1f} GiB of memory, and the device has {total / 2**30:.1f} GiB. "
            f"{advice}"
        )
