"""Turns the `method`, `sigma` and settings of a function's search into a strategy and its units."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from covey import catalog
from covey.errors import UsageError
from covey.evolution.bounds import Floats, limits
from covey.evolution.cma import Cma
from covey.evolution.strategy import Strategy
from covey.evolution.units import default_units, defaults_suit_sigma, names_a_distance
from covey.evolution.values import numbers
from covey.recipe import user_method
from covey.recipe.validation import from_keywords
from covey.reference import Reference

_KEYWORDS = (
    *("method", "seed", "bounds", "integers", "constraints", "restarts", "out"),
    *("steps", "batched", "workers", "callback"),
)


def _sigmas(sigma: ArrayLike, x0: Floats) -> Floats:
    """Check and flatten a sigma that was given for each variable."""
    sigmas = numbers(sigma, "sigma is")
    if sigmas.shape != x0.shape or not (np.isfinite(sigmas) & (sigmas > 0)).all():
        raise UsageError(
            f"sigma is {sigma!r:.80}. It must be a number above 0, or an array of them with x0's shape, "
            f"{x0.shape}."
        )
    return sigmas.ravel()


def in_units(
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
