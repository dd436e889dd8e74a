"""Makes a task's draws from `random` and `np.random` reproducible."""

import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seeded(seed: str) -> Iterator[None]:
    """Seed both global generators inside the context, and restore their states afterwards."""
    import numpy as np  # imported here so that checking a recipe does not need NumPy

    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    random.seed(f"global {seed}")
    np.random.seed(random.getrandbits(32))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
