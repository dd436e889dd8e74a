"""A digest of what an object does, which is the same in every process that defines it in the same way.

It covers code that cannot be imported, and the values which that code uses. A pickle would not serve: it
holds line numbers, the names of a notebook's cells, and a random id for each class.
"""

import dis
import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from covey.objects import importable

DIGITS = 8
_DEEPEST = 50
_PLAIN = (str, bytes, int, float, complex, type(None), range)


def of_code(thing: object, modules: Iterable[str] = ()) -> str:
    """Code from `modules` counts by its contents, although it could be imported."""
    return _digest(_Walk({*modules}).parts(thing, 0))


def modules_used(thing: object) -> set[str]:
    """Return the modules that `thing` is from or refers to, without those that they import in turn."""
    walk = _Walk(set())
    deque(walk.parts(thing, 0), maxlen=0)
    return walk.imported


def of_rows(rows: Iterable[Mapping[str, object]]) -> str:
    return _digest(map(repr, rows))


def _digest(parts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:DIGITS]


class _Walk:
    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        self.imported: set[str] = set()  # the modules of whatever has counted only by its name
        self._seen: dict[int, object] = {}  # it holds each object, so that no id is used again

    def parts(self, x: Any, depth: int) -> Iterator[str]:
        if isinstance(x, _PLAIN):
            yield repr(x)
        elif isinstance(x, ModuleType) and x.__name__ not in self._modules:
            self.imported.add(x.__name__)
            yield x.__name__
        elif self._is_imported(x):
            self.imported.add(x.__module__)
            yield f"{x.__module__}.{x.__qualname__}"
        elif isinstance(x, set | frozenset):  # their order differs between processes
            yield from sorted(_digest(self.parts(item, depth + 1)) for item in x)
        elif depth < _DEEPEST and (isinstance(x, tuple) or id(x) not in self._seen):
            self._seen[id(x)] = x
            yield type(x).__name__
            for part in self._contents(x):
                yield from self.parts(part, depth + 1)

    def _is_imported(self, x: Any) -> bool:
        return callable(x) and importable.module_of(x) is not None and x.__module__ not in self._modules

    def _contents(self, x: Any) -> Iterable[object]:
        if isinstance(x, FunctionType):
            cells, used = _values_used(x)
            # A library's wrapper counts by what it wraps, and not by the library's own state.
            is_own = (
                x.__globals__.get("__name__") in self._modules or "-packages" not in x.__code__.co_filename
            )
            signature = x.__defaults__, x.__kwdefaults__, x.__annotations__  # a tool's schema has its types
            return x.__code__, signature, cells, used if is_own else None
        if isinstance(x, CodeType):
            parameters = x.co_varnames[: x.co_argcount + x.co_kwonlyargcount]  # these name a reward's columns
            return x.co_code, x.co_consts, x.co_names, parameters
        if isinstance(x, type):
            own = {name: y for name, y in vars(x).items() if isinstance(y, FunctionType) or name[:2] != "__"}
            return x.__bases__, own
        if isinstance(x, ModuleType):
            return [item for item in vars(x).items() if item[0][:2] != "__"]
        if isinstance(x, MethodType):
            return x.__func__, x.__self__
        if isinstance(x, partial):
            return x.func, x.args, x.keywords
        if isinstance(x, property | cached_property):
            return [x.fget if isinstance(x, property) else x.func]
        if isinstance(x, list | tuple):
            return x
        if isinstance(x, dict):
            return x.items()
        if hasattr(x, "__wrapped__"):  # such as a static method, or a function that JAX compiles
            return [x.__wrapped__]
        if hasattr(x, "tobytes") or hasattr(type(x), "__array__"):
            with suppress(TypeError, RuntimeError):  # such as a sparse tensor, or a random key of JAX's
                return _array_contents(x)
        if hasattr(x, "__dict__") and not self._is_installed(type(x)):
            return type(x), vars(x)
        return [text] if " at 0x" not in (text := repr(x)) else []

    def _is_installed(self, kind: type) -> bool:
        return (module := importable.module_of(kind)) is not None and not importable.users_file(module)


def _array_contents(x: Any) -> Iterable[object]:
    """Describe an array, a tensor or a pandas table, whose `repr` leaves out the middle and most digits."""
    if hasattr(x, "iloc"):
        return x.axes, x.to_numpy()
    if hasattr(x, "detach"):
        x = x.detach().cpu().double().numpy()
    array = x if hasattr(x, "tobytes") else x.__array__()
    if getattr(array, "dtype", None) == "O":
        return array.shape, array.tolist()
    return getattr(array, "shape", None), hashlib.sha256(array.tobytes()).digest()


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function's code, and of the functions inside it."""
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def _values_used(function: FunctionType) -> tuple[dict[str, object], dict[str, object]]:
    """Return the closure's and the global variables that a function reads.

    One that the function assigns or appends to is left out, since it is a counter or a log. `co_names` would
    not serve: it has attributes too, so `self.seed` would count a notebook's `seed`.
    """
    code = [*instructions(function.__code__)]
    state = {x.argval for x in code if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for one, following in pairwise(code):
        adds = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in ("append", "extend")
        if adds and one.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            state.add(one.argval)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: x.cell_contents for name, x in cells if name not in state and "empty" not in repr(x)}
    read = (x.argval for x in code if x.opname in ("LOAD_GLOBAL", "LOAD_NAME") and x.argval not in state)
    return closure, {name: function.__globals__[name] for name in read if name in function.__globals__}
