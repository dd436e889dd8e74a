"""The settings that PBT searches: their ranges, and the scale on which each one moves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from covey.errors import UsageError
from covey.lazy import np
from covey.recipe.settings import MethodSettings
from covey.recipe.validation import build, check_known, spell

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Values = NDArray[np.float64]  # [members, settings]

Ranges = dict[str, tuple[float, float]]

_HORIZONS = ("discount", "gae_lambda")
_ANY: Ranges = {"lr": (1e-4, 3e-3), "discount": (0.9, 0.999)}
_ON_POLICY = _ANY | {"gae_lambda": (0.8, 0.99), "entropy": (1e-5, 0.03)}
_WITH_TARGETS = _ANY | {"tau": (1e-3, 0.03)}
DEFAULTS: dict[str, Ranges] = {
    "a2c": _ON_POLICY,
    "ppo": _ON_POLICY | {"clip": (0.05, 0.4)},
    "dqn": _ANY | {"final_epsilon": (0.01, 0.2)},
    "ddpg": _WITH_TARGETS | {"noise": (0.03, 0.5)},
    "td3": _WITH_TARGETS | {"noise": (0.03, 0.5)},
    "sac": _WITH_TARGETS,
    "openes": {"lr": (1e-3, 0.1), "sigma": (5e-3, 0.2), "l2": (1e-4, 0.05)},
}


def default(name: str, fixed: Iterable[str]) -> Ranges:
    return {key: bounds for key, bounds in DEFAULTS.get(name, _ANY).items() if key not in fixed}


def checked(search: Any, method: MethodSettings) -> Ranges:
    cls = type(method)
    floats = [key for key, field in cls.model_fields.items() if field.annotation is float]
    movable = [key for key in floats if key not in getattr(cls, "first_values", ())]
    choices = f"Search any of: {', '.join(movable)}."
    if not (isinstance(search, dict) and search):
        raise UsageError(f"method.search needs a range, as in method.search.lr = [1e-4, 1e-2]. {choices}")
    for key, bounds in search.items():
        name = f"method.search.{key}"
        if key in cls.model_fields and key not in movable:
            cause = (
                "is read only at the start"
                if key in floats
                else "is no real number. Members share shapes, counts and switches"
            )
            raise UsageError(f"{name} cannot be searched: it {cause}. {choices}")
        check_known({name: None}, [f"method.search.{key}" for key in movable], {"method.search": method.name})
        pair = isinstance(bounds, list | tuple) and len(bounds) == 2
        if not (pair and all(isinstance(x, int | float) for x in bounds)):
            raise UsageError(
                f"{name} = {spell(bounds)} should be two numbers, [low, high]. "
                f"For one value, set method.learner.{key}."
            )
        for bound in bounds:
            build(cls, dict(method) | {key: bound}, "method.search.")
        if bounds[0] >= bounds[1]:
            raise UsageError(
                f"{name} = {spell(bounds)} is an empty range. Write [low, high], or set method.learner.{key}."
            )
    return {key: (float(low), float(high)) for key, (low, high) in sorted(search.items())}


class HyperparameterSpace:
    """Rates and weights move on a log scale, and a discount moves as g in 1 - exp(-g).

    A range is linear if such a scale cannot reach one of its ends, as for a range from 0.
    """

    names: list[str]

    def __init__(self, ranges: Ranges) -> None:
        self.names = list(ranges)
        self._low, self._high = np.array(list(ranges.values())).T
        horizon = np.isin(self.names, _HORIZONS)
        self._by_horizon, self._by_log = horizon & (self._high < 1), ~horizon & (self._low > 0)

    def drawn(self, members: int, rng: np.random.Generator) -> Values:
        low, high = self.positions(self._low), self.positions(self._high)
        return self.values(rng.uniform(low, high, (members, len(self.names))))

    def positions(self, values: Values) -> Values:
        with np.errstate(all="ignore"):  # in the columns that have another scale
            return np.select([self._by_log, self._by_horizon], [np.log(values), -np.log1p(-values)], values)

    def values(self, positions: Values) -> Values:
        with np.errstate(all="ignore"):
            scaled = [np.exp(positions), -np.expm1(-positions)]
        return self.clipped(np.select([self._by_log, self._by_horizon], scaled, positions))

    def multiplied(self, values: Values, factors: Values) -> Values:
        """Multiply settings by factors, within their ranges. For a discount, g is multiplied."""
        return np.where(
            self._by_horizon, self.values(self.positions(values) * factors), self.clipped(values * factors)
        )

    def clipped(self, values: Values) -> Values:
        return np.clip(values, self._low, self._high)
