"""`covey.maximize`: the ask and tell loop around a Python function."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from covey.errors import RunError, UsageError
from covey.evolution.evaluator import Evaluator
from covey.evolution.folder import SearchFolder
from covey.evolution.optimizer import INFEASIBLE, NOTHING_FINITE, Optimizer, Result
from covey.evolution.strategy import Strategy
from covey.evolution.values import UNDEFINED
from covey.objects import fingerprint
from covey.recipe.settings import Settings, Whole
from covey.recipe.validation import from_keywords
from covey.run.protocols import means_stop

_STEPS = 1000  # the default for a method that does not stop by itself
_EVIDENCE = 10  # warn after this many steps whose points differ in value and are all worse than x0

log = logging.getLogger(__name__)


class _Options(Settings):
    steps: Whole | None = Field(ge=0)
    """The maximum number of generations, over all restarts."""
    batched: bool
    """Whether the function takes all of a step's points at once."""
    workers: Whole = Field(ge=1, le=1024)
    """The number of processes that evaluate the function. With 1, the calling process does."""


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
    integers: ArrayLike | None = None,
    constraints: Callable[[Any], Any] | None = None,
    restarts: int = 0,
    workers: int = 1,
    out: str | os.PathLike[str] | None = None,
    callback: Callable[[Result], Any] | None = None,
    **settings: Any,
) -> Result:
    """Search from `x0` for the point where `f` is highest.

    Args:
        f: Takes a float64 array of x0's shape and returns a number. It is called on x0 first, so the result
            is never worse than a feasible x0.
        x0: The starting point, of any shape.
        method: A strategy's name, or a subclass of `covey.Strategy`.
        sigma: The initial spread of the points, as one number or one for each variable.
        steps: The maximum number of generations. By default CMA-ES runs until it stops improving, and other
            methods take 1,000.
        seed: The seed of the noise.
        batched: Whether `f` takes a stack of points and returns a number for each.
        bounds: `(low, high)`, each a number, an array of x0's shape, or None.
        integers: The indices of the variables that take only whole numbers.
        constraints: A function of one point, which returns numbers that must all be at most 0. `f` is called
            only where they are.
        restarts: How many times CMA-ES restarts with twice the population.
        workers: The number of processes that evaluate `f`. It does not change the result.
        out: A folder in which the search is saved as it goes. The same call continues it.
        callback: Receives the result after each step, and ends the search by returning True.
        **settings: The method's settings, such as `population`.

    Returns:
        A result with the best point as `x`, its `fitness`, and the reason for stopping as `stop`. If no
        point met the constraints, `feasible` is False and `x` is all NaN.

    Example:
        >>> import covey
        >>> result = covey.maximize(lambda x: -((x - [1, 2]) ** 2).sum(), [0.0, 0.0])
        >>> result.x.round(3).tolist()
        [1.0, 2.0]
    """
    for name, function in (("f", f), ("callback", callback or f)):
        if not callable(function):
            raise UsageError(f"{name} must be a function, not {function!r:.80}.")
    options = from_keywords(_Options, {"steps": steps, "batched": batched, "workers": workers})
    space: dict[str, Any] = {"bounds": bounds, "integers": integers, "constraints": constraints}
    optimizer = Optimizer(x0, method, sigma, seed=seed, restarts=restarts, **space, **settings)
    limit = options.steps if options.steps is not None else math.inf if optimizer.converges else _STEPS
    folder = (
        None if out is None else SearchFolder(out, fingerprint.of_code(f, [getattr(f, "__module__", "")]))
    )
    evaluate = Evaluator(f, options.batched, options.workers, folder)

    with folder.held() if folder else nullcontext(), closing(evaluate):
        if not (folder and optimizer._keep_in(folder, "maximize")):
            _evaluate_start(optimizer, evaluate, limit)
        elif folder.is_edited and optimizer.result.fitness > -math.inf:
            _check_same_values(optimizer.result, evaluate, folder)
        if (taken := optimizer.result.steps) > limit:
            raise UsageError(f"The search in {folder} has taken {taken} steps. Give steps={taken} or more.")
        result = _search(optimizer, evaluate, limit, callback)

    if result.feasible and result.fitness > -math.inf:
        return result
    if result.feasible or result.evaluations:
        raise RunError(NOTHING_FINITE)
    log.warning(
        "No point met the constraints, so there is no answer, and result.x is NaN. Check that they can all "
        "be met at once. Then start nearer to where they are, raise sigma, or allow more steps or restarts."
    )
    return replace(result, stop=INFEASIBLE)


def _evaluate_start(optimizer: Optimizer, evaluate: Evaluator, limit: float) -> None:
    points, value = np.empty(0), math.nan
    try:
        points = optimizer._feasible(optimizer._x0)
        value = evaluate(points, "x0").max(initial=-math.inf)
    except UNDEFINED:
        if not limit:
            raise
    if len(points):
        optimizer._start_at(float(value))


def _check_same_values(saved: Result, evaluate: Evaluator, folder: SearchFolder) -> None:
    """Refuse an edited f that gives another value at the best point. A noisy one cannot be judged so."""
    (now,) = evaluate.afresh(saved.x[None])
    if math.isclose(now, saved.fitness, rel_tol=1e-6):
        return
    if np.array_equal([now], evaluate.afresh(saved.x[None]), equal_nan=True):
        raise UsageError(
            f"The search in {folder} is of another function: its best point had {saved.fitness:.6g}, "
            f"and f gives {now:.6g} there. Choose another out."
        )
    log.warning(
        f"f has been edited since the search in {folder} began, and its values are noisy. The search goes on "
        "with those that it has. If f is now another problem, choose another out."
    )


def _search(
    optimizer: Optimizer, evaluate: Evaluator, limit: float, callback: Callable[[Result], Any] | None
) -> Result:
    while True:
        result = optimizer.result
        # A continued search shows its last step again, since the kill may have come before the callback.
        if callback and result.steps and means_stop(callback(result)):
            return replace(result, stop="callback")
        if result.stop or result.steps >= limit:
            break
        optimizer.tell(evaluate(optimizer.ask(), f"step {result.steps}"))

    if result.steps:
        # Under a fixed sigma, the mean ends far nearer to the optimum than any member.
        for last in evaluate(optimizer._feasible(result.mean), f"mean {result.steps}").tolist():
            result = replace(result, evaluations=result.evaluations + 1)
            if result.fitness < last < math.inf:
                result = replace(result, x=result.mean.copy(), fitness=last, feasible=True)
    unbeaten = -math.inf < result.fitness == optimizer._start_value
    if unbeaten and not optimizer.converges and result.steps - optimizer._flat >= _EVIDENCE:
        log.warning(
            "No point was better than x0. If x0 is not the optimum, sigma is too large for some variable: "
            'lower it, give one for each variable as in sigma=[...], or use "cma-es", which adapts it.'
        )
    return replace(result, stop=result.stop or "steps")
