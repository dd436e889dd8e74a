"""What every evolution strategy is: its settings, and pure functions over an explicit state."""

from __future__ import annotations

from abc import abstractmethod
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from covey.evolution.deferred import jax, jnp
from covey.fitness import is_flat
from covey.recipe.settings import AnyCase, MethodSettings, Real, Whole

Population = Annotated[
    Whole, Field(ge=2, le=1_000_000, description="Members in each step. A mirrored pair is two.")
]
Sigma = Annotated[Real, Field(gt=0, description="Standard deviation of the noise on each weight.")]
LearningRate = Annotated[Real, Field(ge=0, description="Step size of the update.")]


class State(NamedTuple):
    mean: jax.Array  # [weights]
    key: jax.Array  # uint32[2], the same for the whole run
    step: jax.Array  # uint32[]
    own: Any = ()  # whatever else the strategy carries, as a pytree


class Strategy(MethodSettings):
    population: Population
    sigma: Sigma
    episodes: Whole = Field(1, ge=1, le=10_000)
    """Episodes that each member plays in a step. All members get the same start states."""
    shift: Annotated[Real | Literal["auto"], AnyCase] = "auto"
    """Taken off each step's reward when members are compared. "auto" is a robot's survival bonus, or 0."""

    @property
    def episodes_per_step(self) -> int:
        return self.population * self.episodes

    def init(self, mean: jax.Array, key: jax.Array) -> State:
        return State(mean, key, jnp.zeros((), jnp.uint32))

    @abstractmethod
    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        """The weights of one member of this step's population."""

    @abstractmethod
    def update(self, state: State, fitness: jax.Array) -> State:
        """The method's own rule. `fitness` is [population], raw, and NaN where a member failed."""

    def tell(self, state: State, fitness: jax.Array) -> State:
        """Take one step. A flat population moves nothing, not even by momentum or decay."""
        flat = is_flat(fitness)
        kept: State = jax.tree.map(
            lambda old, new: jnp.where(flat, old, new), state, self.update(state, fitness)
        )
        return kept._replace(step=state.step + 1)


class Mirrored(Strategy):
    """Members 2i and 2i + 1 lie on opposite sides of the mean, along direction i."""

    @field_validator("population")
    @classmethod
    def _whole_pairs(cls, population: int) -> int:
        if population % 2:
            raise ValueError(f"members come in mirrored pairs, so use {population - 1} or {population + 1}")
        return population

    def member(self, state: State, member_id: jax.Array) -> jax.Array:
        offset = self.sigma * noise(state, member_id // 2)
        return state.mean + jnp.where(member_id % 2 == 0, offset, -offset)


def noise(state: State, direction: jax.Array) -> jax.Array:
    """Standard normal noise, a pure function of (seed, step, direction)."""
    key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, state.step), direction)
    return jax.random.normal(key, state.mean.shape, state.mean.dtype)


def weighted_noise(state: State, directions: jax.Array, weights: jax.Array) -> jax.Array:
    """The sum of weight times noise. Each direction is drawn again in turn, so memory is one vector."""

    def add(total: jax.Array, term: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + term[1] * noise(state, term[0]), None

    return jax.lax.scan(add, jnp.zeros_like(state.mean), (directions, weights.astype(state.mean.dtype)))[0]
