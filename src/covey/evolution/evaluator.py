"""Evaluates a user's function, here or in workers, and never twice where a folder has recorded the value."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from covey.evolution.bounds import Floats
from covey.evolution.folder import SearchFolder
from covey.evolution.values import values_at
from covey.evolution.workers import Workers


class Evaluator:
    def __init__(
        self, f: Callable[[Any], Any], batched: bool, workers: int, folder: SearchFolder | None
    ) -> None:
        self._f, self._batched, self._count, self._folder = f, batched, workers, folder
        # A function that uses JAX must have the same precision in a worker as here.
        precision = {"JAX_ENABLE_X64": str(jax.config.read("jax_enable_x64"))}
        self._workers = Workers(f, batched, workers, precision) if workers > 1 else None

    def __call__(self, points: Floats, label: str) -> Floats:
        """Return the points' values. `label` tells this call from the search's others."""
        if self._folder is None:
            return self.afresh(points)
        keys = [f"{label} {row} {_digest(point.tobytes())}" for row, point in enumerate(points)]
        known = self._folder.values()
        for rows, found in self._evaluated(points, np.flatnonzero([key not in known for key in keys])):
            self._folder.record(new := {keys[row]: value for row, value in zip(rows, found, strict=True)})
            known |= new
        return np.array([known[key] for key in keys], float)

    def afresh(self, points: Floats) -> Floats:
        """Return the points' values, without reading or recording any in the folder."""
        values = np.empty(len(points))
        for rows, found in self._evaluated(points, np.arange(len(points))):
            values[rows] = found
        return values

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _evaluated(self, points: Floats, rows: Any) -> Iterable[tuple[Any, list[float]]]:
        """Evaluate these rows of `points`, and yield each part of them with its values as it finishes."""
        if not len(rows):
            return ()
        parts = np.array_split(rows, min(self._count, len(rows))) if self._batched else rows[:, None]
        if self._workers is None:
            return ((part, values_at(self._f, points[part], self._batched)) for part in parts)
        return ((parts[job], found) for job, found in self._workers.evaluate([points[x] for x in parts]))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
