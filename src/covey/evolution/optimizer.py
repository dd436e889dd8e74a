"""The ask-and-tell interface: any strategy on any function, in float64, inside the caller's own loop."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from covey import seeds
from covey.errors import RunError, UsageError
from covey.evolution import leaves
from covey.evolution.arguments import in_units
from covey.evolution.bounds import Box, Floats, limits
from covey.evolution.cma import Cma
from covey.evolution.constraints import Constraints, are_met, feasible_first, total_violation
from covey.evolution.convergence import Convergence
from covey.evolution.folder import SearchFolder
from covey.evolution.frame import MOST_CONDITION, Frame, reframed
from covey.evolution.integers import Integers
from covey.evolution.strategy import State, Strategy, require_memory, with_sigma_growth
from covey.evolution.values import numbers
from covey.fitness import is_flat
from covey.recipe.es import MOST_MEMBERS
from covey.recipe.settings import Seed, Settings, Whole
from covey.recipe.validation import from_keywords
from covey.run.protocols import Arrays

NOTHING_FINITE = (
    "The function gave NaN or an infinity at every point so far, so there is nothing to rank. "
    "Start from an x0 where it is finite, lower sigma, or keep to its domain with bounds."
)
INFEASIBLE = "infeasible"
_PATIENCE = 10  # steps in a row at which every point fails, or all tie
_STALL = 50  # steps without a better point, in which any method can cross its bounds
_DIVERGED = 1e20  # a point this many initial sigmas from the mean has diverged
# The attributes that a search's folder holds as they are. Their names are part of its format.
_SAVED = (
    *("_units", "_points", "_best", "_fitness", "_mean", "_start_value", "_restarts", "_best_restart"),
    *("_evaluations", "_steps", "_failures", "_flat", "_stalled", "_seeking"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Result:
    """What a search has found so far.

    Attributes:
        x: The best point that was evaluated. It is all NaN while `feasible` is False.
        fitness: The function's value at `x`.
        mean: The centre of the search; with restarts, of the one that found `x`.
        evaluations: The number of points evaluated.
        steps: The number of populations evaluated.
        restarts: The number of times that the search began again.
        stop: Why the search has ended, or None.
        feasible: False if there are constraints, and no point that meets them has given a value.
    """

    x: Floats
    fitness: float
    mean: Floats
    evaluations: int
    steps: int
    restarts: int
    stop: str | None
    feasible: bool = True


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
        integers: The indices of the variables that take only whole numbers.
        constraints: A function of one point, which returns numbers that must all be at most 0.
        restarts: How many times CMA-ES restarts with twice the population.
        out: A folder in which each `tell` saves the search. The same arguments continue it.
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
    _state: State
    _frame: Frame | None
    _points: Floats  # this step's members, followed by the mean
    _integers: Integers | None = None
    _constraints: Constraints | None = None
    _violations: Floats | None = None  # of this step's points, once they have been asked for
    _seeking = False  # whether this restart has yet to find a feasible point
    _folder: SearchFolder | None = None

    def __init__(
        self,
        x0: ArrayLike,
        method: str | type[Strategy] = "cma-es",
        sigma: ArrayLike | None = None,
        *,
        seed: int = 0,
        bounds: Any = None,
        integers: ArrayLike | None = None,
        constraints: Callable[[Any], Any] | None = None,
        restarts: int = 0,
        out: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if "workers" in settings:
            raise UsageError("workers is for covey.maximize. With ask and tell, you evaluate the points.")
        self._x0 = numbers(x0, "x0 is")
        if not (self._x0.size and np.isfinite(self._x0).all()):
            raise UsageError("x0 must hold at least one number, and none that is NaN or infinite.")
        self._options = from_keywords(_Options, {"seed": seed, "restarts": restarts})
        strategy, self._units = in_units(method, sigma, self._x0, bounds, settings)
        self._guessed, self._stalled = sigma is None, 0
        self.converges = isinstance(strategy, Cma)
        if self._options.restarts and not self.converges:
            raise UsageError(
                f'restarts is for "cma-es" and "sep-cma-es", not "{strategy.name}". Leave it out.'
            )
        low, high = limits(bounds, self._x0)
        self._integers = Integers.among(integers, low, high)
        if constraints is not None:
            self._constraints = Constraints(constraints, self._x0.shape)
        self._arguments = {
            "x0": self._x0,
            "method": strategy.name,
            "sigma": None if sigma is None else numbers(sigma, "sigma is"),
            "seed": self._options.seed,
            "bounds": [low, high],
            "integers": self._integers.indices if self._integers else [],
            "constraints": constraints is not None,
            **strategy.model_dump(exclude={"name", "sigma", "episodes", "shift"}),
        }
        if self._integers:
            self._x0 = self._integers.nearest(self._x0.ravel()).reshape(self._x0.shape)
            self._units = self._integers.units(self._units, strategy.sigma)
            low, high = self._integers.without_bounds(low, high)
        sigmas = strategy.sigma * self._units
        self._box = None if bounds is None else Box((low, high), self._x0.ravel(), sigmas)
        self._evaluations = self._steps = self._failures = self._flat = 0
        self._stop: str | None = None
        self._asked, self._start_value = False, -math.inf
        self._begin(strategy, restarts=0)
        self._best, self._fitness = self._x0.ravel(), -math.inf
        self._mean, self._best_restart = self._points[-1], 0
        if out is not None and not self._keep_in(SearchFolder(out), "Optimizer"):
            self._save()

    @property
    def result(self) -> Result:
        """The result so far. It covers only points that were told, and `ask` does not include x0."""
        x, mean = (point.reshape(self._x0.shape).copy() for point in (self._best, self._mean))
        counts = self._evaluations, self._steps, self._restarts
        if self._constraints and self._fitness == -math.inf:
            return Result(np.full_like(x, np.nan), -math.inf, mean, *counts, self._stop and INFEASIBLE, False)
        return Result(x, self._fitness, mean, *counts, self._stop)

    def ask(self) -> Floats:
        """Return this step's points, [points, *x0.shape]. They stay the same until `tell`.

        Points that break a constraint are left out, so there may be fewer than the population, or none.
        """
        points = self._points[:-1]
        if self._constraints:
            if self._violations is None:
                self._violations = self._constraints.violations(points)
            points = points[are_met(self._violations)]
        self._asked = True
        return points.reshape(-1, *self._x0.shape).copy()

    def tell(self, fitness: ArrayLike) -> None:
        """Take a step. `fitness` has each point's value in the order asked; NaN and infinities rank last."""
        if not self._asked:
            raise UsageError("tell takes the values of the points from ask. Call ask before each tell.")
        self._step(numbers(fitness, "tell was given", (len(self.ask()),)))
        self._save()

    def _step(self, told: Floats) -> None:
        told, violations = np.where(np.isfinite(told), told, -np.inf), self._violations
        values = ranked = told
        if violations is not None:
            values = np.full(len(violations), -np.inf)
            values[are_met(violations)] = told
            ranked = feasible_first(values, violations)
        best = values.argmax()
        self._stalled += self._fitness > -math.inf
        if values[best] > self._fitness:
            self._stalled = 0
            self._best, self._fitness = self._points[best].copy(), float(values[best])
            self._best_restart = self._restarts
        if self._fitness == -math.inf and self._evaluations + len(told) >= len(values):
            if self._folder:  # or the same call would meet the same values, once the function is mended
                self._folder.forget_values()
            raise RunError(NOTHING_FINITE)
        self._asked, self._violations = False, None
        self._steps, self._evaluations = self._steps + 1, self._evaluations + len(told)
        self._failures = self._failures + 1 if ranked.max() == -np.inf else 0
        self._flat += bool(is_flat(ranked))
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
            state, frame = _tell(self._strategy, self._state, ranked), self._frame
        if self.converges and float(state.own.condition) > MOST_CONDITION:
            frame, state = reframed(frame, state)
        if self._integers:
            frame, state = self._integers.with_margin(self._strategy, frame, state, self._units)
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
            self._end(self._reason_to_stop(told, violations))

    def _reason_to_stop(self, told: Floats, violations: Floats | None) -> str | None:
        if self._seeking and len(told):
            self._seeking = False
            self._convergence.history = np.empty((2, 0))
        # Until a point is feasible, progress is a fall in the violation.
        progress = -total_violation(violations) if self._seeking and violations is not None else told
        real = self._integers.others if self._integers else slice(None)
        points, start = self._points / self._units, self._x0.ravel() / self._units
        sigma, stretch = float(self._state.own.sigma), self._frame.stretch if self._frame else 1.0
        reason = self._convergence.reason(progress, sigma, stretch, points[:, real], start[real])
        if reason or self._seeking:
            return reason
        outclassed = self._restarts > self._best_restart and self._convergence.is_outclassed(self._fitness)
        # Crawling still gains a little, so it ends only a search that a restart can replace.
        spare = self._restarts < self._options.restarts
        crawling = spare and self._convergence.is_crawling(sigma, float(self._state.own.condition))
        return "stagnated" if outclassed or crawling else None

    def _is_too_coarse(self, values: Floats) -> bool:
        """Tell whether the search is stuck because its units were guessed from wide bounds or a large x0."""
        missed = self._flat == self._steps and values.max() < self._start_value
        if not (self._guessed and (missed or (self._stalled >= _STALL and not self.converges))):
            return False
        coarse = self._units > self._finest_units()
        return bool((coarse & (self._points.std(axis=0) > self._strategy.sigma)).any())

    def _finest_units(self) -> Floats:
        ones = np.ones(self._x0.size)
        return self._integers.units(ones, self._strategy.sigma) if self._integers else ones

    def _narrow(self) -> None:
        """Continue in units a tenth as large, but at least 1, without resetting the schedules."""
        centre = self._best if self._fitness == self._start_value else self._points[-1]
        self._units, self._stalled = np.clip(self._finest_units(), self._units / 10, self._units), 0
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
            self._save()

    def _feasible(self, point: Floats) -> Floats:
        """Return a stack that holds the point, or is empty if the point breaks a constraint."""
        return point[None][: self._constraints is None or self._constraints.allow(point)]

    def _keep_in(self, folder: SearchFolder, caller: str) -> bool:
        """Save each step in `folder`. If it holds a search, continue that one and return True."""
        if saved := folder.open({"caller": caller} | self._arguments):
            self._restore(saved, folder)
        self._folder = folder
        return bool(saved)

    def _save(self) -> None:
        if self._folder is None:
            return
        arrays = {name.lstrip("_"): np.asarray(getattr(self, name)) for name in _SAVED}
        arrays |= leaves.named(self._state, "state") | {"history": self._convergence.history}
        arrays["stop"] = np.frombuffer((self._stop or "").encode(), np.uint8)
        if self._frame:
            arrays |= {"origin": self._frame.origin, "axes": self._frame.axes}
        if self._box:
            arrays["box"] = self._box.start
        self._folder.save(arrays)

    def _restore(self, saved: Arrays, folder: SearchFolder) -> None:
        if (restarts := int(saved["restarts"])) > self._options.restarts:
            raise UsageError(
                f"The search in {folder} has restarted {restarts} times. Give restarts={restarts} or more."
            )
        if restarts:
            self._begin(self._strategy.model_copy(update={"population": len(saved["points"]) - 1}), restarts)
        for name in _SAVED:
            array = saved[name.lstrip("_")]
            setattr(self, name, array if array.ndim else array.item())
        self._state = leaves.rebuilt(self._state, saved, "state")
        self._convergence.history = saved["history"]
        self._frame = Frame(saved["origin"], saved["axes"]) if "axes" in saved else None
        if self._box:
            self._box = Box(self._box.limits, saved["box"], self._strategy.sigma * self._units)
        if self._constraints and self._fitness > -math.inf and not self._constraints.allow(self._best):
            raise UsageError(
                f"The best point of the search in {folder} breaks these constraints, so that search had "
                "others. Give those, or choose another out."
            )
        self._end(saved["stop"].tobytes().decode() or None)  # there may now be a restart to spare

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
        self._seeking = self._constraints is not None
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
            points = self._box(points) if self._box else points
            self._points = self._integers(points) if self._integers else points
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
