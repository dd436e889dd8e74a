"""The base class of evolution strategies: settings, and pure functions over an explicit state."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, field_validator

from covey.errors import UsageError
from covey.evolution.blockwise import blockwise
from covey.fitness import failures_last, is_flat
from covey.lazy import jax, jnp
from covey.recipe.es import CONSTANT, SIGMA, Population, SigmaSchedule, unpaired
from covey.recipe.settings import AnyCase, MethodSettings, Real, Whole
from covey.system import memory

Sigma = Annotated[Real, Field(gt=0, description=SIGMA)]
LearningRate = Annotated[Real, Field(ge=0, description="The step size of the update.")]
Share = Annotated[Real, Field(gt=0, le=1)]

Matrices = Sequence[tuple[int, int]]  # the shapes that the flat weights are made of, in order


def whole_pairs(population: int) -> int:
    if population % 2:
        raise ValueError(unpaired(population))
    return population


def signed(member_id: jax.Array, offset: jax.Array) -> jax.Array:
    """Return `offset` for the first member of a mirrored pair, and its opposite for the second."""
    return jnp.where(member_id % 2 == 0, offset, -offset)


def portion(share: float, count: int) -> int:
    return max(1, round(share * count))


def require_memory(what: str, numbers: int, copies: int, way_out: str) -> None:
    """Refuse an array of 8-byte numbers if it and its working copies do not fit in memory."""
    if copies * (size := 8 * numbers / 2**30) > memory.total() / 2**30:
        raise UsageError(
            f"{what} ({size:,.1f} GiB, and {copies} times that at work), and {memory.describe()}. {way_out}"
        )


class State(NamedTuple):
    mean: jax.Array  # [weights]
    key: jax.Array  # uint32[2], the same for the whole run
    step: jax.Array  # uint32[]
    own: Any = ()  # whatever else the strategy carries, as a pytree


class Strategy(MethodSettings):
    """The base class of an evolution strategy. Define `member` and `update`; see docs/own-method.md.

    Annotated attributes are the method's settings. JAX traces the methods, so they must be pure.

    Args:
        population: The number of members in a step.
        sigma: The standard deviation of the noise.
        episodes: The number of episodes that each member runs in a step.
        shift: Subtracted from each environment step's reward when members are compared.

    Example:
        >>> import covey
        >>> class BestMember(covey.Strategy):
        ...     def member(self, state, member_id):
        ...         return state.mean + self.sigma * self.noise(state, member_id)
        ...
        ...     def update(self, state, fitness):
        ...         return state._replace(mean=self.member(state, fitness.argmax()))
        >>> result = covey.maximize(lambda x: -((x - 1) ** 2).sum(), [0.0], BestMember, steps=30)
        >>> result.x.round(1).tolist()
        [1.0]
    """

    trainer: ClassVar[str] = "covey.control.es.trainer:ControlEsTrainer"
    distributable: ClassVar[bool] = True

    population: Population = 32
    sigma: Sigma = 0.1
    episodes: Whole = Field(1, ge=1, le=10_000)
    """The number of episodes that each member runs in a step. All members get the same start states."""
    shift: Annotated[Real | Literal["auto"], AnyCase] = "auto"
    """Subtracted from each step's reward to compare members. "auto" is a robot's survival bonus, or 0."""

    _axis: str | None = None  # set by `shared_over`
    _replaced: Any = None  # set by `tell`, for the length of one update
    _sigma_growth: float = 50  # see `most_sigma`

    def __hash__(self) -> int:
        # Any strategy must work as a static argument of jit, even one with a list among its settings.
        return hash((type(self), self.population, self.sigma))

    @classmethod
    def guarded(cls) -> Any:
        return resolve_name("covey.evolution.own:guarded")(cls)

    @property
    def episodes_per_step(self) -> int:
        return self.population * self.episodes

    def shift_for(self, survival_bonus: float) -> float:
        return survival_bonus if self.shift == "auto" else self.shift

    def fitted(self, size: int, matrices: Matrices | None = None) -> Self:
        """Return the strategy to use for `size` weights, or raise UsageError if it cannot search them."""
        return self

    def init(self, mean: jax.Array, key: jax.Array) -> State:
        return State(mean, key, jnp.zeros((), jnp.uint32))

    @abstractmethod
    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        """Return the weights of one member of this step's population."""

    @abstractmethod
    def update(self, state: State, fitness: jax.Array) -> State:
        """Return the next state. `fitness` is [population], raw and finite; failures lie below the rest."""

    def spread(self, state: State) -> Any:
        """Return the typical standard deviation of this step's noise, which is logged."""
        return self.sigma

    def tell(self, state: State, fitness: jax.Array, replaced: jax.Array | None = None) -> State:
        """Take one step. NaN is a failure. A flat population moves nothing, not even by momentum or decay.

        `replaced` is [population, weights]: the members as they were scored, if a hybrid has changed any.
        """
        told = self.model_copy()
        told._replaced = replaced
        flat, updated = is_flat(fitness), told.update(state, failures_last(fitness))
        # The cast stops float64 fitness from raising the precision of the state.
        kept: State = jax.tree.map(
            lambda old, new: jnp.where(flat, old, jnp.asarray(new, jnp.result_type(old))), state, updated
        )
        return kept._replace(step=state.step + 1)

    def key(self, state: State, direction: jax.Array) -> jax.Array:
        """Return a random key that is a pure function of (seed, step, direction)."""
        key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
        return jax.random.fold_in(jax.random.fold_in(key, state.step), direction)

    def noise(self, state: State, direction: jax.Array) -> jax.Array:
        """Return standard normal noise of the mean's shape, a pure function of (seed, step, direction)."""
        return jax.random.normal(self.key(state, direction), state.mean.shape, state.mean.dtype)

    def scored(self, state: State, member_id: jax.Array) -> jax.Array:
        """Return the weights that earned a member's fitness. Call this only in `update`."""
        return self.member(state, member_id) if self._replaced is None else self._replaced[member_id]

    def deviation(self, state: State, member_id: jax.Array, sigma: Any) -> jax.Array:
        """Return the noise that leads to the `scored` weights, if each member has a draw of its own."""
        if self._replaced is None:
            return self.noise(state, member_id)
        return jnp.where(sigma > 0, (self.scored(state, member_id) - state.mean) / sigma, 0)

    def weighted_noise(self, state: State, directions: jax.Array, weights: jax.Array) -> jax.Array:
        """Return the weighted sum of the directions' noise, which is drawn again and so is never stored."""

        def term(directions: jax.Array, weights: jax.Array) -> jax.Array:
            return weights @ jax.vmap(self.deviation, (None, 0, None))(state, directions, self.spread(state))

        total: jax.Array = blockwise(
            term, directions, weights.astype(state.mean.dtype), state.mean.size, self._axis
        )
        return total


class Scheduled(Strategy):
    """A strategy that does not adapt its own sigma."""

    sigma_schedule: SigmaSchedule = CONSTANT

    def spread(self, state: State) -> Any:
        return jnp.asarray(self.sigma_schedule.at(self.sigma, state.step), state.mean.dtype)


class Mirrored(Scheduled):
    """Members 2i and 2i + 1 lie on opposite sides of the mean, along direction i."""

    _whole_pairs = field_validator("population")(whole_pairs)

    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        offset = self.spread(state) * self.noise(state, member_id // 2)
        return state.mean + signed(member_id, offset)

    def pair(self, state: State, direction: jax.Array) -> jax.Array:
        """Return both members along a direction, [2, weights], from a single draw of noise."""
        offset: jax.Array = self.spread(state) * self.noise(state, direction)
        return state.mean + jnp.array([[1], [-1]], offset.dtype) * offset


def most_sigma(strategy: Strategy) -> Any:
    """Return the limit of an adapted sigma. The 0.1 lets one that starts far too small reach a useful size.

    Where actions saturate, larger weights cost no reward, and sigma would otherwise grow for ever.
    """
    return strategy._sigma_growth * (strategy.sigma + 0.1)


def limited(strategy: Strategy, new: jax.Array, old: jax.Array) -> jax.Array:
    """Limit the next value of an adapted sigma. In a stored run past the limit, sigma can only fall."""
    if strategy._sigma_growth == math.inf:
        return new
    return jnp.minimum(new, jnp.maximum(old, most_sigma(strategy)))


def with_sigma_growth(strategy: Strategy, growth: float) -> Strategy:
    """Return a copy of the strategy with another factor in `most_sigma`."""
    changed = strategy.model_copy()
    changed._sigma_growth = growth
    return changed


def shared_over(strategy: Strategy, axis: str) -> Strategy:
    """Return a copy for use inside `shard_map`, where the devices of `axis` share the sums of noise."""
    shared = strategy.model_copy()
    shared._axis = axis
    return shared
