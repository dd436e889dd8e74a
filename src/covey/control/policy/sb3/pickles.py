"""Reads a pickle as a description, without importing or calling anything that it names.

Every global becomes an inert stand-in, which only records how the pickle uses it. The functions here then
build arrays and spaces from those records. If a record is not as expected, they raise an ordinary exception.
"""

import io
import pickle
import pickletools
import re
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from covey.errors import UsageError

_MOST_OPCODES = 50_000  # a tensor takes about 30


class StandIn(dict[Any, Any]):
    """What a pickle gets in place of an object, or of a call's result. It keeps any items that are set."""

    name: ClassVar[str]  # of the class or function, with its module
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> "StandIn":
        new = super().__new__(cls)
        new.args = args
        return new

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "StandIn":
        return type(self)(*args)


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[StandIn]:
        return type("StandIn", (StandIn,), {"name": f"{module}.{name}"})

    def persistent_load(self, key: Any) -> Any:
        return key


def described(data: bytes) -> Any:
    """Return a pickle's contents, with a `StandIn` for each object and a subclass of it for each global."""
    # The unpickler allocates whatever a length or an index asks for, and an extension code can bypass
    # `find_class`. So the opcodes are checked first.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        too_large = opcode.name.endswith("PUT") and int(argument or 0) > _MOST_OPCODES
        if too_large or count > _MOST_OPCODES or opcode.name.startswith("EXT"):
            raise ValueError("a pickle in it is unlike any that Stable-Baselines3 writes")
    return _Reader(io.BytesIO(data)).load()


def _short_name(record: StandIn) -> str:
    return record.name.rpartition(".")[2]


def _dtype(record: StandIn) -> np.dtype[Any]:
    code, order = record.args[0], record.state[1]
    if not re.fullmatch(r"[<>|][biuf][1248]", order + code):
        raise ValueError("an array does not hold numbers")
    return np.dtype(str(order + code))


def array(record: Any) -> NDArray[Any]:
    """Build a NumPy array or scalar, or a Python number, as an array."""
    if isinstance(record, int | float):
        return np.array(record)
    order: Any
    match _short_name(record):
        case "scalar":
            (dtype, data), shape, order = record.args, (), "C"
        case "_frombuffer":
            data, dtype, shape, order = record.args[:4]
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = record.state
            order = "F" if is_fortran else "C"
        case _:
            raise ValueError(f"{record.name} stands where an array should")
    return np.frombuffer(data, _dtype(dtype)).reshape(shape, order=order)


def space(record: StandIn) -> spaces.Space[Any]:
    """Build a space that Gymnasium, or the older Gym, pickled."""
    state, kind = record.state, _short_name(record)
    if kind == "Dict":
        return spaces.Dict([(key, space(child)) for key, child in state["spaces"].items()])
    if kind == "Box":
        dtype = _dtype(state["dtype"]).type
        return spaces.Box(array(state["low"]).astype(dtype), array(state["high"]).astype(dtype), dtype=dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(state["n"])
    if kind not in ("Discrete", "MultiDiscrete"):
        raise ValueError(f"{record.name} stands where one of Gymnasium's spaces should")
    start, dtype = array(state.get("start", 0)), _dtype(state["dtype"]).type
    if start.any():
        raise UsageError(
            f"The model has a {kind} space that does not start at 0, although Stable-Baselines3 counts from "
            "0. Use a model that was trained on a space that does."
        )
    built: spaces.Space[Any] = (
        spaces.Discrete(int(array(state["n"])))
        if kind == "Discrete"
        else spaces.MultiDiscrete(array(state["nvec"]))
    )
    built.dtype = np.dtype(dtype)
    return built
