"""The unit of each variable of a function.

A strategy searches the variables divided by their units, so that sigma and every other setting that is a
distance suit variables of any size.
"""

from typing import Any

import numpy as np

from covey.evolution.bounds import FAR, Floats
from covey.evolution.cem import Cem
from covey.evolution.strategy import Strategy

_WIDEST = 1e9  # bounds wider than this many times x0, such as the largest float, say nothing about scale
_USUAL_SIGMA = (1e-3, 1.0)  # the range that the default lr and floors suit


def default_units(start: Floats, low: Floats, high: Floats) -> Floats:
    """Use the width of a variable's bounds or, without two bounds, a tenth of x0 but at least 1."""
    width = np.clip(high, -FAR, FAR) - np.clip(low, -FAR, FAR)
    bounded = (width > 0) & (width / _WIDEST <= np.maximum(abs(start), 1))
    return np.where(bounded, width, np.maximum(abs(start) / 10, 1))


def names_a_distance(strategy: Strategy, given: dict[str, Any]) -> bool:
    """Tell whether the user gave a setting that is in the variables' own units, and must stay in them."""
    if not type(strategy).__module__.startswith("covey."):  # Covey cannot know what its settings mean
        return bool(given.keys() - {"population", "sigma"})
    distances = {"floor", "final_floor", "l2"} | ({"lr"} if strategy.lr_follows_sigma else set())
    schedules = ["sigma_schedule"] + ["lr_schedule"] * strategy.lr_follows_sigma
    ends = (getattr(strategy, name).final for name in schedules if name in given)
    return any(given.get(name) for name in distances) or any(ends)


def defaults_suit_sigma(strategy: Strategy) -> bool:
    """Tell whether the strategy's default distances suit the sigma that the user gave."""
    if isinstance(strategy, Cem):  # its floors undo a small sigma, and do a large one no harm
        return strategy.sigma >= _USUAL_SIGMA[0]
    return not strategy.lr_follows_sigma or _USUAL_SIGMA[0] <= strategy.sigma <= _USUAL_SIGMA[1]
