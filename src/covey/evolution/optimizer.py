"""The ask-and-tell interface: any strategy on any function, in float64, inside the caller's own loop."""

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
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from covey import catalog, seeds
from covey.errors import RunError, UsageError
from covey.evolution.bounds import Box, Floats, limits
from covey.evolution.cma import Cma
from covey.evolution.convergence import Convergence
from covey.evolution.frame import MOST_CONDITION, Frame, reframed
from covey.evolution.strategy import State, Strategy, require_memory, with_sigma_growth
from covey.evolution.units import default_units, defaults_suit_sigma, names_a_distance
from covey.fitness import is_flat
from covey.recipe import user_method
from covey.recipe.es import MOST_MEMBERS
from covey.recipe.settings import Seed, Settings, Whole
from covey.recipe.validation import from_keywords
from covey.reference import Reference

NOTHING_FINITE = (
    "The function gave NaN or an infinity at every point so far, so there is nothing to rank. "
    "Start from an x0 where it is finite, lower sigma, or keep to its domain with bounds."
)
_PATIENCE = 10  # steps in a row at which every point fails, or all tie
_STALL = 50  # steps without a better point, in which any method can cross its bounds
_DIVERGED = 1e20  # a point this many initial sigmas from the mean has diverged
_KEYWORDS = ("method", "seed", "bounds", "restarts", "steps", "batched", "callback")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Result:
    """What a search has found so far.

    Attributes:
        x: The best point that was evaluated.
        fitness: The function's value at `x`.
        mean: The centre of the search; with restarts, of the one that found `x`.
        evaluations: The number of points evaluated.
        steps: The number of populations evaluated.
        restarts: The number of times that the search began again.
        stop: Why the search has ended, or None.
    """

    x: Floats
    fitness: float
    mean: Floats
    evaluations: int
    steps: int
    restarts: int
    stop: str | None


class _Options(Settings):
    seed: Seed
    """The seed of the noise."""
    restarts: Whole = Field(ge=0)
    """How many times CMA-ES restarts from x0, with twice the population, once it stops improving."""


class Optimizer:
    """Maximise a function in your own loop: `ask` for points, then `tell` their values.

    An optimiser can be pickled between steps.

    Args:
        x0: The starting point, of any shape.
        method: A strategy's name, or a subclass of `covey.Strategy`.
        sigma: The initial spread of the points, as one number or one for each variable.
        seed: The seed of the noise.
        bounds: `(low, high)`, each a number, an array of x0's shape, or None.
        restarts: How many times CMA-ES restarts with twice the population.
        **settings: The method's settings, such as `population`.

    Example:
        >>> import covey
        >>> optimizer = covey.Optimizer([0.0, 0.0], sigma=0.5)
        >>> while not optimizer.result.stop:
        ...     points = optimizer.ask()
        ...     optimizer.tell(-((points - [1, 2]) ** 2).sum(axis=1))
        >>> optimizer.result.x.round(3).tolist()
        [1.0, 2.0]
    """

    converges: bool  # only CMA-ES stops by itself; other methods continue for as long as they are told

    _strategy: Strategy
    _frame: Frame | None

    def __init__(
        self,
        x0: ArrayLike,
        method: str | type[Strategy] = "cma-es",
        sigma: ArrayLike | None = None,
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
        strategy, self._units = _in_units(method, sigma, self._x0, bounds, settings)
        self._guessed, self._stalled = sigma is None, 0
        self.converges = isinstance(strategy, Cma)
        if self._options.restarts and not self.converges:
            raise UsageError(
                f'restarts is for "cma-es" and "sep-cma-es", not "{strategy.name}". Leave it out.'
            )
        self._box = None if bounds is None else Box(bounds, self._x0, strategy.sigma * self._units)
        self._evaluations = self._steps = self._failures = self._flat = 0
        self._stop: str | None = None
        self._asked, self._start_value = False, -math.inf
        self._begin(strategy, restarts=0)
        self._best, self._fitness = self._x0.ravel(), -math.inf
        self._mean, self._best_restart = self._points[-1], 0

    @property
    def result(self) -> Result:
        """The result so far. It covers only points that were told, and `ask` does not include x0."""
        x, mean = (point.reshape(self._x0.shape).copy() for point in (self._best, self._mean))
        return Result(x, self._fitness, mean, self._evaluations, self._steps, self._restarts, self._stop)

    def ask(self) -> Floats:
        """Return this step's points, [population, *x0.shape]. They stay the same until `tell`."""
        self._asked = True
        return self._points[:-1].reshape(-1, *self._x0.shape).copy()

    def tell(self, fitness: ArrayLike) -> None:
        """Take a step. `fitness` has each point's value in the order asked; NaN and infinities rank last."""
        if not self._asked:
            raise UsageError("tell takes the values of the points from ask. Call ask before each tell.")
        values = numbers(fitness, "tell was given", (self._strategy.population,))
        values = np.where(np.isfinite(values), values, -np.inf)
        best = values.argmax()
        self._stalled += 1
        if values[best] > self._fitness:
            self._stalled = 0
            self._best, self._fitness = self._points[best].copy(), float(values[best])
            self._best_restart = self._restarts
        if self._fitness == -math.inf:
            raise RunError(NOTHING_FINITE)
        self._asked, self._steps, self._evaluations = False, self._steps + 1, self._evaluations + len(values)
        self._failures = self._failures + 1 if values[best] == -np.inf else 0
        self._flat += bool(is_flat(values))
        if self._is_too_coarse(values):
            self._narrow()
            return
        if self._flat == self._steps == _PATIENCE and values[best] > -np.inf:
            advice = (
                "They are all worse than x0, so lower sigma."
                if values[best] < self._start_value
                else "Raise sigma, or start where the function has a slope."
            )
            log.warning(
                f"In each of the first {_PATIENCE} steps all points had the same value, so the search has "
                f"not moved. {advice}"
            )

        with _float64_on_host():
            state, frame = _tell(self._strategy, self._state, values), self._frame
        if self.converges and float(state.own.condition) > MOST_CONDITION:
            frame, state = reframed(frame, state)
        finite = self._take(self._strategy, state, frame)
        if self._restarts == self._best_restart:
            self._mean = self._points[-1]
        if not finite:
            self._end("diverged")
        elif self._failures == _PATIENCE:
            log.warning(
                f"The function gave NaN or an infinity at every point of the last {_PATIENCE} steps. Lower "
                "sigma, or keep to its domain with bounds."
            )
            self._end("failed")
        elif self.converges and not self._stop:
            sigma, stretch = float(state.own.sigma), frame.stretch if frame else 1.0
            points, start = self._points / self._units, self._x0.ravel() / self._units
            self._end(self._convergence.reason(values, sigma, stretch, points, start))

    def _is_too_coarse(self, values: Floats) -> bool:
        """Tell whether the search is stuck because its units were guessed from wide bounds or a large x0."""
        missed = self._flat == self._steps and values.max() < self._start_value
        if not (self._guessed and (missed or (self._stalled >= _STALL and not self.converges))):
            return False
        return bool(((self._units > 1) & (self._points.std(axis=0) > self._strategy.sigma)).any())

    def _narrow(self) -> None:
        """Continue in units a tenth as large, but at least 1, without resetting the schedules."""
        centre = self._best if self._fitness == self._start_value else self._points[-1]
        self._units, self._stalled = np.clip(1.0, self._units / 10, self._units), 0
        if self._box:
            self._box = Box(self._box.limits, centre, self._strategy.sigma * self._units)
        with _float64_on_host():
            state = _init(self._strategy, centre / self._units, self._state.key)
        self._take(self._strategy, state._replace(step=self._state.step), None)

    def _start_at(self, value: float) -> None:
        """Count one evaluation of x0, which is the best point until another beats it."""
        self._evaluations += 1
        if math.isfinite(value):
            self._fitness = self._start_value = value

    def __getstate__(self) -> dict[str, Any]:
        # JAX arrays would be unpickled in float32, so the state is stored as NumPy arrays.
        return vars(self) | {"_state": jax.device_get(self._state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_units" not in state:  # pickled by the first release, which gave up at a far lower condition
            self._units, self._frame, self._start_value = np.ones(self._x0.size), None, -math.inf
            self._guessed, self._stalled = False, 0
            self._strategy = with_sigma_growth(self._strategy, math.inf)
            self._stop = None if self._stop == "condition" else self._stop

    def _begin(self, strategy: Strategy, restarts: int) -> None:
        require_memory(
            f"A step has {strategy.population:,} points of {self._x0.size:,} numbers",
            strategy.population * self._x0.size,
            copies=4 if self._box is None else 8,
            way_out="Use a smaller population.",
        )
        key = seeds.entropy(self._options.seed, seeds.Stream.NOISE, restarts).generate_state(2)
        with _float64_on_host():
            # A function's optimum may lie at any distance, so a runaway is stopped and not limited.
            strategy = with_sigma_growth(strategy.fitted(self._x0.size), math.inf)
            state = _init(strategy, self._x0.ravel() / self._units, key)
        if not self._take(strategy, state, None):
            raise UsageError("The first points are NaN or infinite. Lower sigma.")
        self._strategy, self._restarts, self._failures = strategy, restarts, 0
        self._convergence = Convergence(self._x0.size, strategy.population, strategy.sigma)

    def _take(self, strategy: Strategy, state: State, frame: Frame | None) -> bool:
        """Move to `state` and return True, unless its points have diverged or overflowed."""
        with _float64_on_host():
            points = np.asarray(_points(strategy, state))
        with np.errstate(over="ignore", invalid="ignore"):
            points = frame(points) if frame else points
            finite = bool(abs(points - points[-1]).max() <= _DIVERGED * strategy.sigma)  # False for NaN
            points = points * self._units
        if finite := finite and bool(np.isfinite(points).all()):
            self._state, self._frame = state, frame
            self._points = self._box(points) if self._box else points
        return finite

    def _end(self, reason: str | None) -> None:
        self._stop = self._stop or reason
        population = 2 * self._strategy.population  # IPOP (Auger and Hansen 2005)
        if reason and self._restarts < self._options.restarts and population <= MOST_MEMBERS:
            try:
                self._begin(self._strategy.model_copy(update={"population": population}), self._restarts + 1)
                self._stop = None
            except UsageError as error:  # raising would lose the result so far
                log.warning(f"There are no more restarts. {error}")


def numbers(value: Any, source: str, shape: tuple[int, ...] | None = None) -> Floats:
    """Copy `value` as float64. NumPy alone would read None as NaN, and drop an imaginary part."""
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


def _sigmas(sigma: ArrayLike, x0: Floats) -> Floats:
    """Check and flatten a sigma that was given for each variable."""
    sigmas = numbers(sigma, "sigma is")
    if sigmas.shape != x0.shape or not (np.isfinite(sigmas) & (sigmas > 0)).all():
        raise UsageError(
            f"sigma is {sigma!r:.80}. It must be a number above 0, or an array of them with x0's shape, "
            f"{x0.shape}."
        )
    return sigmas.ravel()


def _in_units(
    method: str | type[Strategy], sigma: ArrayLike | None, x0: Floats, bounds: Any, settings: dict[str, Any]
) -> tuple[Strategy, Floats]:
    """Return the strategy, and the unit in which it measures each variable."""
    start, (low, high) = x0.ravel(), limits(bounds, x0)
    each = isinstance(sigma, list | tuple) or bool(np.ndim(sigma))  # type: ignore[arg-type]
    strategy = _strategy(method, x0.size, settings if sigma is None or each else settings | {"sigma": sigma})
    named = names_a_distance(strategy, settings)
    if sigma is None:
        return strategy, np.ones(x0.size) if named else default_units(start, low, high)
    sigmas = _sigmas(sigma, x0) if each else np.full(x0.size, strategy.sigma)
    _require_resolution(sigmas, start, low < high)
    if not each and (named or defaults_suit_sigma(strategy)):
        return strategy, np.ones(x0.size)
    return _strategy(method, x0.size, settings | {"sigma": 1.0}), sigmas


def _require_resolution(sigmas: Floats, start: Floats, free: NDArray[np.bool_]) -> None:
    if (lost := np.flatnonzero(free & (sigmas < np.spacing(abs(start)) / 10))).size:
        raise UsageError(
            f"Entry {lost[0]} of x0 is {start[lost[0]]:g}, so a sigma of {sigmas[lost[0]]:g} is lost in its "
            "rounding. Raise sigma, or give one for each entry, as in sigma=[...]."
        )


def _strategy(method: str | type[Strategy], size: int, settings: dict[str, Any]) -> Strategy:
    if isinstance(method, str):
        name = method if Reference.parse(method) else method.lower()
        cls = catalog.method_class(name)
    elif not isinstance(method, type):
        raise UsageError(
            f'{method!r:.80} is not a method. Name one such as "cma-es", or a subclass of covey.Strategy; '
            "give the spread of the points as sigma=."
        )
    else:
        cls = user_method.checked(method)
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
    """Return the members, followed by the mean."""
    members = jax.vmap(strategy.member, (None, 0))(state, jnp.arange(strategy.population, dtype=jnp.uint32))
    return jnp.concatenate([members, state.mean[None]])


@partial(jax.jit, static_argnums=0)
def _tell(strategy: Strategy, state: State, fitness: jax.Array) -> State:
    return strategy.tell(state, fitness)
