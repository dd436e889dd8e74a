"""Ask and tell: any strategy on any function, in float64, for a caller who owns the loop."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from covey import catalog, seeds
from covey.errors import RunError, UsageError
from covey.evolution.bounds import Box, Floats
from covey.evolution.cma import Cma
from covey.evolution.convergence import Convergence
from covey.evolution.strategy import State, Strategy, require_memory
from covey.fitness import is_flat
from covey.recipe import own
from covey.recipe.es import MOST_MEMBERS
from covey.recipe.settings import Seed, Settings, Whole
from covey.recipe.validation import from_keywords

NOTHING_FINITE = (
    "The function gave NaN or an infinity at every point so far, so there is nothing to rank. "
    "Start from an x0 where it is finite, lower sigma, or keep to its domain with bounds."
)
_PATIENCE = 10  # steps in a row at which every point fails, or all tie
_KEYWORDS = ("method", "seed", "bounds", "restarts", "steps", "batched", "callback")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Result:
    x: Floats  # the best point that was evaluated
    fitness: float  # its raw value
    mean: Floats  # the centre of the search; with restarts, of the one that found x
    evaluations: int
    steps: int
    restarts: int
    stop: str | None  # why the search is over, if it is


class _Options(Settings):
    seed: Seed
    """Decides the noise."""
    restarts: Whole = Field(ge=0)
    """Times that CMA-ES starts again from x0, with twice the population, when it can gain no more."""


class Optimizer:
    """Maximise by turns: `ask` for points, then `tell` their values. The arguments are `covey.maximize`'s."""

    converges: bool  # only CMA-ES does: other methods go on for as long as they are told

    def __init__(
        self,
        x0: ArrayLike,
        method: str | type[Strategy] = "cma-es",
        sigma: float | None = None,
        *,
        seed: int = 0,
        bounds: Any = None,
        restarts: int = 0,
        **settings: Any,
    ) -> None:
        self._x0 = numbers(x0, "x0 is")
        if not (self._x0.size and np.isfinite(self._x0).all()):
            raise UsageError("x0 must hold at least one number, and none that is NaN or infinite.")
        self._options = from_keywords(_Options, {"seed": seed, "restarts": restarts})
        strategy = _strategy(method, self._x0.size, settings | ({} if sigma is None else {"sigma": sigma}))
        self.converges = isinstance(strategy, Cma)
        if self._options.restarts and not self.converges:
            raise UsageError(
                f'restarts is for "cma-es" and "sep-cma-es", not "{strategy.name}". Leave it out.'
            )
        self._box = None if bounds is None else Box(bounds, self._x0, strategy.sigma)
        self._evaluations = self._steps = self._failures = self._flat = 0
        self._stop: str | None = None
        self._asked = False
        self._begin(strategy, restarts=0)
        self._best, self._fitness = self._points[-1], -math.inf
        self._mean, self._best_restart = self._best, 0

    @property
    def result(self) -> Result:
        """The search so far. Before the first `tell`, its fitness is minus infinity."""
        x, mean = (point.reshape(self._x0.shape).copy() for point in (self._best, self._mean))
        return Result(x, self._fitness, mean, self._evaluations, self._steps, self._restarts, self._stop)

    def ask(self) -> Floats:
        """This step's points, [population, *x0.shape]. They are the same until `tell`."""
        self._asked = True
        return self._points[:-1].reshape(-1, *self._x0.shape).copy()

    def tell(self, fitness: ArrayLike) -> None:
        """Take a step, from the value of each point in the order asked. NaN and infinities rank last."""
        if not self._asked:
            raise UsageError("tell takes the values of the points from ask. Call ask before each tell.")
        values = numbers(fitness, "tell was given", (self._strategy.population,))
        values = np.where(np.isfinite(values), values, -np.inf)
        best = values.argmax()
        if values[best] > self._fitness:
            self._best, self._fitness = self._points[best].copy(), float(values[best])
            self._best_restart = self._restarts
        if self._fitness == -math.inf:
            raise RunError(NOTHING_FINITE)
        self._asked, self._steps, self._evaluations = False, self._steps + 1, self._evaluations + len(values)
        self._failures = self._failures + 1 if values[best] == -np.inf else 0
        self._flat += bool(is_flat(values))
        if self._flat == self._steps == _PATIENCE:
            log.warning(
                f"In each of the first {_PATIENCE} steps all points had the same value, so the search has "
                "not moved. Raise sigma, or start where the function has a slope."
            )

        with _float64_on_host():
            state = _tell(self._strategy, self._state, values)
        finite = self._take(self._strategy, state)
        if self._restarts == self._best_restart:
            self._mean = self._points[-1]
        if not finite:
            self._end("diverged")
        elif self._failures == _PATIENCE:
            log.warning(f"The function gave NaN or an infinity at every point of the last {_PATIENCE} steps.")
            self._end("failed")
        elif self.converges and not self._stop:
            self._end(self._convergence.reason(values, float(state.own.sigma), float(state.own.condition)))

    def __getstate__(self) -> dict[str, Any]:
        # As NumPy's arrays: JAX's would be unpickled in float32.
        return vars(self) | {"_state": jax.device_get(self._state)}

    def _begin(self, strategy: Strategy, restarts: int) -> None:
        require_memory(
            f"A step has {strategy.population:,} points of {self._x0.size:,} numbers",
            strategy.population * self._x0.size,
            copies=4 if self._box is None else 8,
            way_out="Use a smaller population.",
        )
        key = seeds.entropy(self._options.seed, seeds.Stream.NOISE, restarts).generate_state(2)
        with _float64_on_host():
            strategy = strategy.fitted(self._x0.size)
            state = _init(strategy, self._x0.ravel(), key)
        if not self._take(strategy, state):
            raise UsageError("The first points are NaN or infinite. Lower sigma.")
        self._strategy, self._restarts, self._failures = strategy, restarts, 0
        self._convergence = Convergence(self._x0.size, strategy.population, strategy.sigma)

    def _take(self, strategy: Strategy, state: State) -> bool:
        """Go on to `state`, unless its points have overflowed."""
        with _float64_on_host():
            points = np.asarray(_points(strategy, state))
        if finite := bool(np.isfinite(points).all()):
            self._state, self._points = state, self._box(points) if self._box else points
        return finite

    def _end(self, reason: str | None) -> None:
        self._stop = self._stop or reason
        population = 2 * self._strategy.population  # IPOP (Auger and Hansen 2005)
        if reason and self._restarts < self._options.restarts and population <= MOST_MEMBERS:
            try:
                self._begin(self._strategy.model_copy(update={"population": population}), self._restarts + 1)
                self._stop = None
            except UsageError as error:  # what has been found is worth more than the error
                log.warning(f"There are no more restarts. {error}")


def numbers(value: Any, source: str, shape: tuple[int, ...] | None = None) -> Floats:
    """A float64 copy of `value`. NumPy alone would read None as NaN, and drop an imaginary part."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "cSU":
            raise TypeError
        array = np.vectorize(float, [float])(array) if array.dtype == object else array.astype(float)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{source} {value!r:.80}. Use real numbers, with NaN for a failure.") from None
    if shape is not None and array.shape != shape:
        raise UsageError(f"{source} the shape {array.shape}. It must be {shape}, one number for each point.")
    return array


def _strategy(method: str | type[Strategy], size: int, settings: dict[str, Any]) -> Strategy:
    if isinstance(method, str):
        name = method if catalog.split_file_name(method) else method.lower()
        cls = catalog.method_class(name)
    elif not isinstance(method, type):
        raise UsageError(
            f'{method!r:.80} is not a method. Name one such as "cma-es", or a subclass of covey.Strategy; '
            "give the spread of the points as sigma=."
        )
    else:
        cls = own.checked(method)
        name = cls.__name__
    if not issubclass(cls, Strategy):
        trains = (
            "language models" if isinstance(method, str) and name in catalog.LANGUAGE_METHODS else "policies"
        )
        raise UsageError(f'"{name}" trains {trains}. For a function, use a method such as "cma-es".')
    if unused := sorted(settings.keys() & {"name", "episodes", "shift"}):
        raise UsageError(
            f"{unused[0]} is a setting of recipes, and means nothing for a function. Leave it out."
        )
    defaults: dict[str, Any] = {"name": name}
    if issubclass(cls, Cma):
        defaults["population"] = 4 + int(3 * math.log(size))
    if name == "openes":
        defaults["l2"] = 0  # weight decay would move the function's optimum
    strategy: Strategy = from_keywords(cls, defaults | settings, owner=name, others=_KEYWORDS)
    return strategy


@contextmanager
def _float64_on_host() -> Iterator[None]:
    # The function takes its points on the host, so a GPU would only add transfers.
    with jax.enable_x64(True), jax.default_device("cpu"):
        yield


# The strategy is static, so another search with the same settings compiles nothing.
@partial(jax.jit, static_argnums=0)
def _init(strategy: Strategy, mean: jax.Array, key: jax.Array) -> State:
    return strategy.init(mean, key)


@partial(jax.jit, static_argnums=0)
def _points(strategy: Strategy, state: State) -> jax.Array:
    """The members, and then the mean."""
    members = jax.vmap(strategy.member, (None, 0))(state, jnp.arange(strategy.population, dtype=jnp.uint32))
    return jnp.concatenate([members, state.mean[None]])


@partial(jax.jit, static_argnums=0)
def _tell(strategy: Strategy, state: State, fitness: jax.Array) -> State:
    return strategy.tell(state, fitness)
