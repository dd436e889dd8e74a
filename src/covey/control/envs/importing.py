"""Importing the user's environment so that its module draws the same random numbers in every process."""

import os
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# No module is likely to choose this seed itself, which would look as if it had left the generators alone.
IMPORT_SEED = 0x5EED_C07E
_GLOBALS: tuple[Any, ...] = (random, np.random)

drawn = False
"""Whether an import in this process has used a global generator, or the system's entropy."""


class SeededImport:
    """Import the environment's module within `importing`, and then make each copy of it through `make`."""

    def __init__(self) -> None:
        self._left: dict[Any, Any] = {}  # the state of each global generator that the import has used

    @contextmanager
    def importing(self) -> Iterator[None]:
        global drawn
        for library in _GLOBALS:
            library.seed(IMPORT_SEED)
        before = _states()
        with _noting_entropy():
            yield
        after = _states()
        self._left = {x: after[x] for x in _GLOBALS if pickle.dumps(after[x]) != pickle.dumps(before[x])}
        drawn |= bool(self._left)

    def make(self, constructor: Callable[[], Any]) -> Any:
        """If the module has seeded a global generator, every copy is made from the state that it left.

        Otherwise the generator starts from entropy, or every copy would pick the same "random" port.
        """
        for library in _GLOBALS:
            library.seed(None)
        _restore(self._left)
        return constructor()


@contextmanager
def keeping_globals() -> Iterator[None]:
    """For work in the caller's process, whose own draws must go on as if nothing had happened."""
    states = _states()
    try:
        yield
    finally:
        _restore(states)


def _states() -> dict[Any, Any]:
    return {random: random.getstate(), np.random: np.random.get_state(legacy=False)}


def _restore(states: dict[Any, Any]) -> None:
    for library, state in states.items():
        (random.setstate if library is random else np.random.set_state)(state)


@contextmanager
def _noting_entropy() -> Iterator[None]:
    """`default_rng()` with no seed draws through `secrets`, and so through `random`'s name for urandom."""

    def noted(size: int) -> bytes:
        global drawn
        drawn = True
        return os.urandom(size)

    vars(random)["_urandom"] = noted
    try:
        yield
    finally:
        vars(random)["_urandom"] = os.urandom
