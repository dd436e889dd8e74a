"""Importing the user's environment so that its module draws the same random numbers in every process."""

import os
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# No module is likely to choose this seed itself. One that did would seem not to have used the generators.
IMPORT_SEED = 0x5EED_C07E
_GLOBALS: tuple[Any, ...] = (random, np.random)

drawn = False
"""Whether an import in this process has used a global generator, or the system's entropy."""


class SeededImport:
    """Import the environment's module within `importing`, and then make each copy of it through `make`."""

    def __init__(self) -> None:
        self._after_import: dict[Any, Any] = {}  # the state of each global generator that the import has used

    @contextmanager
    def importing(self) -> Iterator[None]:
        global drawn
        for library in _GLOBALS:
            library.seed(IMPORT_SEED)
        before = _states()
        with _noting_entropy():
            yield
        after = _states()
        self._after_import = {
            x: after[x] for x in _GLOBALS if pickle.dumps(after[x]) != pickle.dumps(before[x])
        }
        drawn |= bool(self._after_import)

    def make(self, constructor: Callable[[], Any]) -> Any:
        """Make a copy of the environment.

        If the module seeded a global generator, every copy starts from the state that the import left.
        Otherwise the generator starts from entropy, so that the copies do not all pick the same "random"
        port.
        """
        for library in _GLOBALS:
            library.seed(None)
        _restore(self._after_import)
        return constructor()


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Restore the global generators afterwards, so that the caller's own draws are not affected."""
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
    """Detect draws of system entropy. An unseeded `default_rng()` goes through `random._urandom`."""

    def noted(size: int) -> bytes:
        global drawn
        drawn = True
        return os.urandom(size)

    vars(random)["_urandom"] = noted
    try:
        yield
    finally:
        vars(random)["_urandom"] = os.urandom
