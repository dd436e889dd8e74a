"""The interface of PBT's members, which are either RL learners or evolution strategies."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from covey.control.policy.normalizer import Moments
from covey.control.policy.policy import Policy
from covey.run.protocols import Arrays, Blocks, Row

Settings = dict[str, NDArray[np.float32]]  # the searched settings, with a value for each member


class MembersStep(NamedTuple):
    """The result of one step of every member."""

    state: Any
    weights: NDArray[np.float32]  # [members, weights]
    finite: NDArray[np.bool_]  # False for a member that has diverged
    samples: int
    moments: Moments  # of the normaliser, which the members share
    metrics: Row  # of all members' episodes
    member_metrics: dict[str, NDArray[Any]]  # with a value for each member
    fresh: Any = None  # new samples for the replay buffer, which the members also share


class PbtMembers(Protocol):
    """Trains every member of a PBT population for one step, by RL or by ES.

    The members' training state is passed in and returned, so a step changes nothing until `commit`.
    """

    first: Any

    def step(
        self, state: Any, settings: Settings, policy: Policy, weights: Any, step: int, /
    ) -> MembersStep: ...

    def copied(self, state: Any, parents: NDArray[np.int64], /) -> Any: ...

    def commit(self, step: MembersStep, /) -> None: ...

    def arrays(self, state: Any, /) -> Arrays: ...

    def blocks(self) -> Blocks: ...

    def restored(self, arrays: Arrays) -> Any: ...


def copier(state: Any, place: Any) -> Callable[[Any, NDArray[np.int64]], Any]:
    """Compile a function that gives each member its parent's row, in states shaped like `state`."""

    def copied(state: Any, parents: Any) -> Any:
        return jax.tree.map(lambda x: x[parents], state)

    members = len(jax.tree.leaves(state)[0])
    compiled = jax.jit(copied, out_shardings=place).lower(state, np.zeros(members, np.int32)).compile()
    return lambda state, parents: compiled(state, parents.astype(np.int32))
