"""`covey.maximize`: the ask and tell loop around a Python function."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from covey.errors import RunError, UsageError
from covey.evolution.bounds import Floats
from covey.evolution.optimizer import NOTHING_FINITE, Optimizer, Result, numbers
from covey.evolution.strategy import Strategy
from covey.recipe.settings import Settings, Whole
from covey.recipe.validation import from_keywords

_STEPS = 1000  # the default for a method that does not stop by itself
_EVIDENCE = 10  # warn after this many steps whose points differ in value and are all worse than x0

log = logging.getLogger(__name__)


class _Options(Settings):
    steps: Whole | None = Field(ge=0)
    """The maximum number of generations, over all restarts."""
    batched: bool
    """Whether the function takes all of a step's points at once."""


def maximize(
    f: Callable[[Any], Any],
    x0: ArrayLike,
    method: str | type[Strategy] = "cma-es",
    sigma: ArrayLike | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    batched: bool = False,
    bounds: Any = None,
    restarts: int = 0,
    callback: Callable[[Result], Any] | None = None,
    **settings: Any,
) -> Result:
    """Search from `x0` for the point where `f` is highest.

    Args:
        f: Takes a float64 array of x0's shape and returns a number. It is called on x0 first, so the result
            is never worse than x0.
        x0: The starting point, of any shape.
        method: A strategy's name, or a subclass of `covey.Strategy`.
        sigma: The initial spread of the points, as one number or one for each variable.
        steps: The maximum number of generations. By default CMA-ES runs until it stops improving, and other
            methods take 1,000.
        seed: The seed of the noise.
        batched: Whether `f` takes a stack of points and returns a number for each.
        bounds: `(low, high)`, each a number, an array of x0's shape, or None.
        restarts: How many times CMA-ES restarts with twice the population.
        callback: Receives the result after each step, and ends the search by returning True.
        **settings: The method's settings, such as `population`.

    Returns:
        A result with the best point as `x`, its `fitness`, and the reason for stopping as `stop`.

    Example:
        >>> import covey
        >>> result = covey.maximize(lambda x: -((x - [1, 2]) ** 2).sum(), [0.0, 0.0])
        >>> result.x.round(3).tolist()
        [1.0, 2.0]
    """
    for name, function in (("f", f), ("callback", callback or f)):
        if not callable(function):
            raise UsageError(f"{name} must be a function, not {function!r:.80}.")
    options = from_keywords(_Options, {"steps": steps, "batched": batched})
    optimizer = Optimizer(x0, method, sigma, seed=seed, bounds=bounds, restarts=restarts, **settings)
    limit = options.steps if options.steps is not None else math.inf if optimizer.converges else _STEPS

    def evaluate(points: Floats) -> ArrayLike:
        if options.batched:
            return numbers(f(points), f"For points of shape {points.shape}, f returned", points.shape[:1])
        return [_number(f(point)) for point in points]

    def value_at(point: Floats) -> float:
        return float(np.asarray(evaluate(point[None].copy()))[0])

    try:
        first = value_at(optimizer.result.x)
    except (ArithmeticError, ValueError):
        # A start such as all zeros may be the only point where f is undefined. Any other error will recur.
        if not limit:
            raise
        first = math.nan
    optimizer._start_at(first)
    result = optimizer.result
    while not result.stop and result.steps < limit:
        optimizer.tell(evaluate(optimizer.ask()))
        result = optimizer.result
        # Only a boolean stops the search, because a callback that ends in file.write(...) returns a number.
        answer = callback(result) if callback else None
        if (isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_) and answer:
            return replace(result, stop="callback")

    if result.steps:
        # Under a fixed sigma, the mean ends far nearer to the optimum than any member.
        last, result = value_at(result.mean), replace(result, evaluations=result.evaluations + 1)
        if result.fitness < last < math.inf:
            result = replace(result, x=result.mean.copy(), fitness=last)
    if result.fitness == -math.inf:
        raise RunError(NOTHING_FINITE)
    if result.fitness == first and not optimizer.converges and result.steps - optimizer._flat >= _EVIDENCE:
        log.warning(
            "No point was better than x0. If x0 is not the optimum, sigma is too large for some variable: "
            'lower it, give one for each variable as in sigma=[...], or use "cma-es", which adapts it.'
        )
    return replace(result, stop=result.stop or "steps")


def _number(value: Any) -> float:
    if isinstance(value, float):
        return value
    array = numbers(value, "f returned")
    if array.size != 1:
        raise UsageError(f"f returned the shape {array.shape} for one point. It must return one number.")
    return float(array.item())
