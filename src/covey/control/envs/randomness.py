"""Seeding, for each episode, every random generator that can be found from a Gymnasium environment.

Those are `random` and `np.random`, and the generators that the environment, its wrappers, its spaces and the
user's modules hold. Copies of an environment take turns in one process, so each copy keeps its own state for
any generator that they share.
"""

import copy
import hashlib
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import gymnasium
import numpy as np

from covey import usercode
from covey.control.envs.wrappers import Env, layers

# The search for generators must end soon, even if the environment holds a data set.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 256
_PLAIN = (int, float, str, bytes, type(None), np.ndarray, np.generic, ModuleType, type)

_set_bit_generator = vars(np.random)["set_bit_generator"]  # public, but missing from NumPy's type stubs
_BUILT_IN: dict[str, Any] = {"random": vars(random)["_inst"], "numpy.random": np.random.mtrand._rand}
_current = dict(_BUILT_IN)  # what each module's functions draw from, while they are redirected


class _Redirected:
    """Replaces a function of `random` or `np.random`. Like the original, it does not bind as a method."""

    def __init__(self, module: str, name: str) -> None:
        self.__module__, self.__name__, self.__qualname__ = module, name, name

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return getattr(_current[self.__module__], self.__name__)(*args, **keywords)


@contextmanager
def redirected() -> Iterator[None]:
    """Give each episode its own generator behind `random` and `np.random`.

    Import the user's code inside this context. Saving and restoring the modules' own generators instead would
    take longer than a simple environment's step.
    """
    bits = vars(np.random)["get_bit_generator"]()
    modules = [sys.modules[name] for name in _BUILT_IN]
    originals = [(x, name, getattr(x, name)) for x in modules for name in x.__all__]
    for module, name, _ in originals:
        if hasattr(_BUILT_IN[module.__name__], name):
            setattr(module, name, _Redirected(module.__name__, name))
    try:
        yield
    finally:
        for module, name, original in originals:
            setattr(module, name, original)
        _current.update(_BUILT_IN)
        _set_bit_generator(bits)


def global_state() -> object:
    """Return a value that changes whenever something draws from `random` or `np.random`."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


class Randomness:
    """The generators of one copy of an environment."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937()
        # A RandomState keeps a spare normal draw outside its bit generator, so each copy has its own.
        self._globals = {"random": random.Random(), "numpy.random": np.random.RandomState(self._bits)}
        self._streams: dict[str, _Stream] = {}  # keyed by their path, which is the same in every copy
        self.shared: list[_Stream] = []
        self.states: dict[_Stream, Any] = {}  # this copy's state of the streams that another copy holds

    def find_generators(self, env: Env, modules: Iterable[ModuleType]) -> None:
        """Find the generators of an environment that has just been made."""
        for layer in layers(env):
            _unshare_spaces(layer)
        for path, generator in _generators(env, modules):
            stream = self._streams[path] = _STREAMS.setdefault(id(generator), _Stream(generator))
            stream.users.add(self)
            if len(stream.users) > 1:
                for user in stream.users:
                    if stream not in user.shared:
                        user.shared.append(stream)

    def enter(self) -> None:
        """Switch to this copy's generators. Call this before each call into the environment."""
        _current.update(self._globals)
        _set_bit_generator(self._bits)  # for libraries that reach NumPy's global generator directly
        for stream in self.shared:
            stream.hand_to(self)

    @contextmanager
    def preserved(self, env: Env) -> Iterator[None]:
        """Restore the generators after a call such as `render`, whose draws must not affect the episode."""
        own = env.unwrapped.np_random
        streams = [*self._streams.values(), _Stream(getattr(own, "bit_generator", own))]
        states = [stream.get() for stream in streams]
        Randomness().enter()
        yield
        for stream, state in zip(streams, states, strict=True):
            stream.set(state)

    def seed(self, seed: int) -> None:
        self.enter()
        random.seed(seed)
        np.random.seed(seed)
        for path, stream in self._streams.items():
            stream.seed(hashlib.blake2b(f"{seed} {path}".encode(), digest_size=32).digest())
            stream.holder = self


class _Stream:
    """A generator of any library, and the copy of the environment whose state it holds now."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self.users: WeakSet[Randomness] = WeakSet()
        self.holder: Randomness | None = None
        self.get: Callable[[], Any]
        self.set: Callable[[Any], Any]
        if isinstance(generator, np.random.BitGenerator):
            self.get, self.set = partial(getattr, generator, "state"), partial(setattr, generator, "state")
        elif isinstance(generator, random.Random):
            self.get, self.set = generator.getstate, generator.setstate
        else:
            self.get, self.set = generator.get_state, generator.set_state

    def hand_to(self, user: Randomness) -> None:
        if self.holder is not user:
            if self.holder:
                self.holder.states[self] = self.get()
            if self in user.states:
                self.set(user.states[self])
            self.holder = user

    def seed(self, digest: bytes) -> None:
        generator, low = self._generator, int.from_bytes(digest[:16])
        # For this usual kind, setting the state takes a fifth of the time of making a new generator.
        if type(generator) is np.random.PCG64:
            state = {"state": low, "inc": int.from_bytes(digest[16:]) | 1}
            self.set({"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0})
        elif isinstance(generator, np.random.BitGenerator):
            self.set(type(generator)(low).state)
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(low % 2**32)
        else:
            generator.manual_seed(low % 2**63)


_STREAMS: WeakValueDictionary[int, _Stream] = WeakValueDictionary()  # by the id of their generator


def users_modules() -> list[ModuleType]:
    modules = sorted(sys.modules.copy().items())
    return [module for _, module in modules if usercode.user_files([_attributes(module).get("__file__")])]


def _unshare_spaces(env: Env) -> None:
    """Copy any space that is a class attribute, since sharing its generator among copies would be slow."""
    for name in ("action_space", "observation_space"):
        if name not in vars(env) and isinstance(space := getattr(type(env), name, None), gymnasium.Space):
            setattr(env, name, copy.deepcopy(space))


def _generators(env: Env, modules: Iterable[ModuleType]) -> Iterator[tuple[str, Any]]:
    """Yield each generator once, with the shortest path to it."""
    kinds: tuple[type, ...] = (np.random.BitGenerator, np.random.RandomState, random.Random)
    waiting: deque[tuple[str, Any]] = deque([("env", env)])
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
        waiting.append(("torch", torch.default_generator))
    # A class from a notebook reaches a worker with globals that belong to no module.
    classes = (cls for layer in layers(env) for cls in type(layer).__mro__)
    methods = (x for cls in classes for x in vars(cls).values() if type(x) is FunctionType)
    own = (sys.modules.get(type(layer).__module__) for layer in layers(env))
    for named in (
        *map(_attributes, (*modules, *own)),
        *{id(x.__globals__): x.__globals__ for x in methods}.values(),
    ):
        waiting += [
            (f"{named['__name__']}.{name}", value)
            for name, value in named.items()
            if issubclass(type(value), (np.random.Generator, *kinds))
        ]
    # These two are seeded as plain `seed` calls would, so that an episode can be replayed without Covey.
    seen = set(map(id, _BUILT_IN.values()))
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
        yield "np_random", value.np_random  # this generator is made on first access
    yield from _attributes(value).items()
    if issubclass(kind, gymnasium.Env):
        for parent in kind.__mro__:
            own = {name: x for name, x in vars(parent).items() if name not in vars(value)}
            yield from ((name, x) for name, x in own.items() if not name.startswith("__") and not callable(x))


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes without calling `__getattr__`, which in a proxy may do anything."""
    try:
        named: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return dict(named)
