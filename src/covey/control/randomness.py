"""Making an episode's seed decide every random generator that a Gymnasium environment can be seen to reach.

Those are `random` and `np.random`, and the generators that the environment, its wrappers, its spaces and the
user's modules hold. Copies of an environment take turns in one process, so each keeps its own place in any
generator that they share.
"""

import copy
import hashlib
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import gymnasium
import numpy as np

from covey import usercode
from covey.control.wrappers import Env, layers

# The search for generators must end soon, even if the environment holds a data set.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 256
_PLAIN = (int, float, str, bytes, type(None), np.ndarray, np.generic, ModuleType, type)

_set_bit_generator = vars(np.random)["set_bit_generator"]  # public, but missing from NumPy's type stubs
_python = random.Random()  # what the functions of `random` draw from, once they are redirected


def redirect_python_random() -> None:
    """Let each episode have a generator behind `random`. Call it before the user's code is imported.

    Saving and restoring the module's own generator would take longer than a simple environment's step.
    """

    def redirected(name: str) -> Callable[..., Any]:
        return lambda *args, **keywords: getattr(_python, name)(*args, **keywords)

    for name in random.__all__:
        if isinstance(getattr(getattr(random, name), "__self__", None), random.Random):
            setattr(random, name, redirected(name))


def global_state() -> object:
    """A value that changes whenever something draws from `random` or `np.random`."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


class Randomness:
    """The generators of one copy of an environment."""

    def __init__(self) -> None:
        self._python, self._numpy = random.Random(), np.random.MT19937()
        self._streams: dict[str, _Stream] = {}  # by where they were found, which is alike in every copy
        self.shared: list[_Stream] = []
        self.states: dict[_Stream, Any] = {}  # its place in those that another copy is using

    def adopt(self, env: Env, modules: Iterable[ModuleType]) -> None:
        """Find the generators of an environment that has just been made."""
        for layer in layers(env):
            _unshare_spaces(layer)
        for path, generator in _generators(env, modules):
            stream = self._streams[path] = _STREAMS.setdefault(id(generator), _Stream(generator))
            stream.users.add(self)
            if len(stream.users) > 1:
                for user in stream.users:
                    user.shared += [stream] * (stream not in user.shared)

    def enter(self) -> None:
        """Before each call into the environment."""
        global _python
        _python = self._python
        _set_bit_generator(self._numpy)
        for stream in self.shared:
            stream.hand_to(self)

    def seed(self, seed: int) -> None:
        self.enter()
        random.seed(seed)
        np.random.seed(seed)
        for path, stream in self._streams.items():
            stream.seed(hashlib.blake2b(f"{seed} {path}".encode(), digest_size=32).digest())
            stream.holder = self


class _Stream:
    """A generator of any library, and the copy whose place it is at."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self.users: WeakSet[Randomness] = WeakSet()
        self.holder: Randomness | None = None
        self._get: Callable[[], Any]
        self._set: Callable[[Any], Any]
        if isinstance(generator, np.random.BitGenerator):
            self._get, self._set = partial(getattr, generator, "state"), partial(setattr, generator, "state")
        elif isinstance(generator, random.Random):
            self._get, self._set = generator.getstate, generator.setstate
        else:
            self._get, self._set = generator.get_state, generator.set_state

    def hand_to(self, user: Randomness) -> None:
        if self.holder is not user:
            if self.holder:
                self.holder.states[self] = self._get()
            if self in user.states:
                self._set(user.states[self])
            self.holder = user

    def seed(self, digest: bytes) -> None:
        generator, low = self._generator, int.from_bytes(digest[:16])
        if type(generator) is np.random.PCG64:  # the usual kind, and this is a fifth of the time of a new one
            state = {"state": low, "inc": int.from_bytes(digest[16:]) | 1}
            self._set({"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0})
        elif isinstance(generator, np.random.BitGenerator):
            self._set(type(generator)(low).state)
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(low % 2**32)
        else:
            generator.manual_seed(low % 2**63)


_STREAMS: WeakValueDictionary[int, _Stream] = WeakValueDictionary()  # by the id of their generator


def users_modules() -> list[ModuleType]:
    modules = sorted(sys.modules.copy().items())
    return [module for _, module in modules if usercode.own([_attributes(module).get("__file__")])]


def _unshare_spaces(env: Env) -> None:
    """A space that is a class attribute has one generator for all copies, which would be slow to share."""
    for name in ("action_space", "observation_space"):
        if name not in vars(env) and isinstance(space := getattr(type(env), name, None), gymnasium.Space):
            setattr(env, name, copy.deepcopy(space))


def _generators(env: Env, modules: Iterable[ModuleType]) -> Iterator[tuple[str, Any]]:
    """Each generator once, with the shortest path to it."""
    kinds: tuple[type, ...] = (np.random.BitGenerator, np.random.RandomState, random.Random)
    waiting: deque[tuple[str, Any]] = deque([("env", env)])
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
        waiting.append(("torch", torch.default_generator))
    for module in (*modules, *(sys.modules.get(type(layer).__module__) for layer in layers(env))):
        named = _attributes(module)
        waiting += [
            (f"{named['__name__']}.{name}", value)
            for name, value in named.items()
            if issubclass(type(value), (np.random.Generator, *kinds))
        ]
    # These two are seeded as plain `seed` calls would, so that an episode can be replayed without Covey.
    seen = {id(np.random.mtrand._rand), id(vars(random)["_inst"])}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if issubclass(type(value), np.random.Generator):
            value = value.bit_generator
        if id(value) in seen or issubclass(type(value), (*_PLAIN, random.SystemRandom)):
            continue
        seen.add(id(value))
        if issubclass(type(value), kinds):
            yield path, value
        else:
            waiting += [(f"{path}.{name}", part) for name, part in _parts(value)]


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = enumerate(islice(dict.items(value), _MOST_ITEMS))
        yield from ((key if isinstance(key, str) else place, item) for place, (key, item) in items)
    elif issubclass(kind, list | tuple):
        yield from enumerate(value[:_MOST_ITEMS])
    elif kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield name, cell.cell_contents
    elif issubclass(kind, gymnasium.Space | gymnasium.Env) and not issubclass(kind, gymnasium.Wrapper):
        yield "np_random", value.np_random  # which is made when it is first asked for
    yield from _attributes(value).items()
    if issubclass(kind, gymnasium.Env):
        for parent in kind.__mro__:
            own = {name: x for name, x in vars(parent).items() if name not in vars(value)}
            yield from ((name, x) for name, x in own.items() if not name.startswith("__") and not callable(x))


def _attributes(value: Any) -> dict[str, Any]:
    """Without running any `__getattr__`, which in a proxy or a lazy module may do anything."""
    try:
        named: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return dict(named)
