"""New coordinates for CMA-ES, for when its covariance matrix can stretch no further.

In float64, a matrix's axes can differ in length by about 1e7 times, and variables in their natural units
often differ by more. So a matrix near that limit becomes part of the coordinates, and the search goes on from
the identity with the same distribution of points. pycma does the same.
"""

from typing import NamedTuple

import numpy as np

from covey.evolution.bounds import Floats
from covey.evolution.cma import Shape
from covey.evolution.strategy import State

MOST_CONDITION = 1e12  # at this condition number, the least eigenvalue still has about four digits


class Frame(NamedTuple):
    origin: Floats
    axes: Floats  # a row for each axis, or only the diagonal for "sep-cma-es"

    def __call__(self, points: Floats) -> Floats:
        return self.origin + self.stretched(points)

    def stretched(self, offsets: Floats) -> Floats:
        return offsets @ self.axes if self.axes.ndim == 2 else offsets * self.axes

    @property
    def stretch(self) -> float:
        """The ratio between the largest and the smallest scale of a variable."""
        lengths = abs(np.atleast_2d(self.axes)).max(axis=0)
        return float(lengths.max() / lengths.min())


def reframed(frame: Frame | None, state: State) -> tuple[Frame, State]:
    """Move the state's mean and covariance into the frame, and return the new frame and state."""
    shape: Shape = state.own
    mean, root = np.asarray(state.mean), np.asarray(shape.root)
    if root.ndim == 2:
        identity, path = np.eye(len(root)), np.linalg.solve(root, shape.path)
    else:
        identity, path = np.ones_like(root), np.asarray(shape.path) / root
    own = shape._replace(covariance=identity, root=identity, condition=np.ones(()), path=path)  # type: ignore[arg-type]
    frame = Frame(frame(mean), frame.stretched(root)) if frame else Frame(mean, root)
    return frame, state._replace(mean=np.zeros_like(mean), own=own)  # type: ignore[arg-type]
