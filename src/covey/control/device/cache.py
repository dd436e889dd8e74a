"""Covey's cache of compiled programs on disk, which is bounded and replaces damaged entries.

JAX's own bound needs file locks, which some cluster file systems lack, and fails on entries that were written
without it. JAX also never overwrites an entry that it cannot read.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

Compiled = TypeVar("Compiled")

MOST_BYTES = 128 * 2**20
_LEAST_SECONDS = 0.2  # a quicker compilation is not worth a file
_UNREADABLE = r"Error reading persistent compilation cache entry for '([^']*)'"
_UNWRITABLE = "Error writing persistent compilation cache entry"


def cached(compile_: Callable[[], Compiled]) -> Compiled:
    """Call `compile_` with the cache on, unless the user has chosen a cache of their own."""
    config: Any = jax.config
    folder = platformdirs.user_cache_path("covey") / "jax"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if config.jax_compilation_cache_dir is not None or not os.access(folder, os.W_OK):
        return compile_()
    with _using(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _UNWRITABLE)  # on a full disk, the program is just not cached
        try:
            return _replacing_damaged(folder, compile_)
        finally:
            _prune(folder)


def _replacing_damaged(folder: Path, compile_: Callable[[], Compiled]) -> Compiled:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _UNREADABLE)
        try:
            return compile_()
        except UserWarning as warning:
            if not (damaged := re.match(_UNREADABLE, str(warning))):
                raise
    # JAX's warning names the function and not the entry, so delete all of that function's entries.
    for path in folder.glob(f"{damaged[1]}-*"):
        with suppress(OSError):
            path.unlink()
    warnings.filterwarnings("ignore", _UNREADABLE)
    return compile_()


def _prune(folder: Path) -> None:
    """Delete the entries that were used longest ago, until the rest fit."""
    entries = []
    for path in folder.glob("*-cache"):
        with suppress(OSError):  # another run may be pruning too
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MOST_BYTES:
            with suppress(OSError):
                path.unlink()


@contextmanager
def _using(folder: Path) -> Iterator[None]:
    config: Any = jax.config
    seconds = config.jax_persistent_cache_min_compile_time_secs
    try:
        _configure(str(folder), _LEAST_SECONDS)
        yield
    finally:
        _configure(None, seconds)


def _configure(folder: str | None, seconds: float) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", seconds)
    compilation_cache.reset_cache()
