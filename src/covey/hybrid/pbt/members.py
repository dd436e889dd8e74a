"""What PBT asks of its members, whether they are learners or searches."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from covey.control.policy.normalizer import Moments
from covey.control.policy.policy import Policy
from covey.run.protocols import Arrays, Blocks, Row

Settings = dict[str, NDArray[np.float32]]  # the searched ones, with a value for each member


class Advance(NamedTuple):
    """One step of every member."""

    stage: Any
    weights: NDArray[np.float32]  # [members, weights]
    sound: NDArray[np.bool_]
    samples: int
    moments: Moments  # of the normaliser, which they share
    metrics: Row  # of all their episodes
    own: dict[str, NDArray[Any]]  # metrics with a value for each member
    fresh: Any = None  # samples for the buffer, which they share too


class PbtMembers(Protocol):
    """Their training states are a `stage` that goes in and comes out, so only `keep` changes anything."""

    first: Any

    def advanced(
        self, stage: Any, settings: Settings, policy: Policy, weights: Any, step: int
    ) -> Advance: ...

    def copied(self, stage: Any, parents: NDArray[np.int64]) -> Any: ...

    def keep(self, advance: Advance) -> None: ...

    def arrays(self, stage: Any) -> Arrays: ...

    def blocks(self) -> Blocks: ...

    def restored(self, arrays: Arrays) -> Any: ...


def copier(state: Any, place: Any) -> Callable[[Any, NDArray[np.int64]], Any]:
    """For states like this one: each member's row becomes its parent's."""

    def copied(state: Any, parents: Any) -> Any:
        return jax.tree.map(lambda x: x[parents], state)

    members = len(jax.tree.leaves(state)[0])
    compiled = jax.jit(copied, out_shardings=place).lower(state, np.zeros(members, np.int32)).compile()
    return lambda state, parents: compiled(state, parents.astype(np.int32))
