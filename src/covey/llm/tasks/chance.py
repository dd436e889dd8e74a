"""Making a task's draws from `random` and `np.random` repeat."""

import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seeded(seed: str) -> Iterator[None]:
    """Inside it, `seed` decides the two global generators. They then go on from where they were."""
    import numpy as np  # here, so that a recipe is checked without it

    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    random.seed(f"global {seed}")
    np.random.seed(random.getrandbits(32))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
