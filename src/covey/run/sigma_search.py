"""The probe for method.sigma = "auto": try several sigmas before the first step, and pick one.

Trials are keyed by their *exponent*: a trial's sigma is the method's default times 2 to that power.
"""

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

from covey.run.protocols import Row

STEPS = 4  # the probe's budget, in training steps; broken members reply at length, so it can cost five
_COARSE_EXPONENTS = (0, -2, 2, -4, 4)  # the first trials
_EXTENSION = 3  # how many doublings to go past the largest or smallest sigma tried
_FEWEST_MEMBERS = 4


class SigmaTrial(NamedTuple):
    sigma: float
    reward: float | None  # the median over members, or None if most of them failed
    mean: float  # the mean and standard deviation of the members' fitness
    std: float
    collapsed: bool
    samples: int
    floor: float = 0.0  # the reward that counts as nothing

    @classmethod
    def of(cls, sigma: float, rewards: Any, fitness: Any, collapsed: bool, samples: int) -> "SigmaTrial":
        """Summarise a trial from NumPy arrays with an entry for each member, which is NaN if it failed."""
        finite = fitness == fitness  # false for NaN
        finite_fitness = fitness[finite]
        if 2 * len(finite_fitness) < len(fitness):
            return cls(sigma, None, -math.inf, 0.0, True, samples)
        std = float(finite_fitness.std()) if finite_fitness.max() > finite_fitness.min() else 0.0
        return cls(
            sigma, median(rewards[finite].tolist()), float(finite_fitness.mean()), std, collapsed, samples
        )

    def has_collapsed(self, lowest: "SigmaTrial", blank: bool) -> bool:
        """Return whether this sigma broke the model, for which the trial with the `lowest` sigma
        stands in.
        """
        if self.collapsed or self.reward is None or lowest.reward is None:
            return True
        if blank:
            return abs(self.reward) < lowest.reward / 10
        floor = min(self.floor, lowest.floor)
        little_left = lowest.reward > floor and self.reward - floor < (lowest.reward - floor) / 10
        return self.mean + self.std < lowest.mean - lowest.std or little_left


def members(population: int) -> int:
    """Return the number of members in each trial: half of a large population, in whole pairs."""
    return min(population, max(_FEWEST_MEMBERS, population // 4 * 2))


def search_sigma(
    run_trial: Callable[[float], SigmaTrial],
    default: float,
    count: int,
    margin: float = 0,
    blank: bool = False,
    stop_early: bool = True,
) -> tuple[list[SigmaTrial], float]:
    """Run up to `count` trials, and return them in order of sigma with the sigma to use.

    After a coarse pass, the trials close in on the best sigma. The choice is `margin` doublings below the
    best, and the last trial tests it.

    A `blank` model has learned nothing, so any perturbation may cost it a little reward. Its members count as
    collapsed only if they earn almost nothing. With `stop_early`, the search ends if the first two trials
    score the same, since sigma then makes no difference.
    """
    trials: dict[float, SigmaTrial] = {}
    while len(trials) < count:
        exponent = (
            _COARSE_EXPONENTS[len(trials)] if len(trials) < len(_COARSE_EXPONENTS) else _next_exponent(trials)
        )
        if (
            len(trials) == count - 1
            and (best := _best_exponent(trials)) is not None
            and best - margin not in trials
        ):
            exponent = best - margin
        trials[exponent] = run_trial(float(f"{default * 2**exponent:.3g}"))
        if stop_early and len(trials) == 2 and _same_scores(*trials.values()):
            return sorted(trials.values()), trials[0].sigma
        lowest = trials[min(trials)]
        first_collapsed = min(
            (key for key, x in trials.items() if x.has_collapsed(lowest, blank)), default=math.inf
        )
        trials |= {key: x._replace(collapsed=True) for key, x in trials.items() if key >= first_collapsed}
    if (best := _best_exponent(trials)) is None:
        return sorted(trials.values()), _fallback(trials, default)
    usable = [exponent for exponent, trial in trials.items() if trial.std and not trial.collapsed] or [best]
    return sorted(trials.values()), trials[min(usable, key=lambda key: abs(key + margin - best))].sigma


def _fallback(trials: dict[float, SigmaTrial], default: float) -> float:
    """Choose sigma when members differ in no trial: the default, unless a smaller sigma scored better."""
    lowest = trials[min(trials)]
    if trials[0].mean >= lowest.mean:
        return default
    return max(
        trial.sigma for exponent, trial in trials.items() if exponent < 0 and trial.mean >= lowest.mean
    )


def _same_scores(one: SigmaTrial, other: SigmaTrial) -> bool:
    """Return whether two trials scored exactly alike.

    That happens when a policy starts from zero and takes the argmax of its outputs, which no scale changes.
    """
    return one.std > 0 and (one.mean, one.std) == (other.mean, other.std) and not one.collapsed


def _best_exponent(trials: dict[float, SigmaTrial]) -> float | None:
    """Return the exponent of the largest sigma whose members are intact and still differ enough.

    That sigma explores most, and its lr is the largest.
    """
    differing = {exponent: trial for exponent, trial in trials.items() if trial.std}
    if not (intact := {exponent: trial.std for exponent, trial in differing.items() if not trial.collapsed}):
        return min(differing, default=None)
    return max(exponent for exponent, std in intact.items() if std >= max(intact.values()) / 3)


def _next_exponent(trials: dict[float, SigmaTrial]) -> float:
    if (best := _best_exponent(trials)) is None or trials[best].collapsed:
        above = min((exponent for exponent, trial in trials.items() if trial.collapsed), default=math.inf)
        below = max((exponent for exponent in trials if exponent < above), default=-math.inf)
    else:
        below, above = best, min((exponent for exponent in trials if exponent > best), default=math.inf)
    if math.isinf(above - below):
        return above - _EXTENSION if math.isinf(below) else below + _EXTENSION
    return (below + above) / 2


def row(trials: list[SigmaTrial], method: Any, extra_samples: int = 0) -> Row:
    """Return the probe's metrics for the first step's row. `method` already has the chosen sigma."""
    figures = {"sigma": method.sigma, "samples": extra_samples + sum(trial.samples for trial in trials)}
    figures |= {"lr": method.lr} if hasattr(method, "lr") else {}
    for number, trial in enumerate(trials):
        shown = {
            "sigma": trial.sigma,
            "reward": trial.reward,
            "std": trial.std,
            "collapsed": int(trial.collapsed),
        }
        figures |= {f"{number}/{name}": x for name, x in shown.items()}
    return {f"probe/{key}": x for key, x in figures.items()}


def tried(row: Row) -> list[Row]:
    """Return the trials that a row records, from the smallest sigma up."""
    trials: list[Row] = []
    while f"{(prefix := f'probe/{len(trials)}/')}sigma" in row:
        trials.append({key: row[prefix + key] for key in ("sigma", "reward", "std", "collapsed")})
    return trials


def recorded(rows: Sequence[Row]) -> Row | None:
    """Return the row that has the probe's metrics, if a probe ran."""
    return next((row for row in rows if "probe/sigma" in row), None)


def rules_out_larger(row: Row) -> bool:
    """Return whether the probe rejected a larger sigma than it chose, or found that sigma has no effect."""
    trials = tried(row)
    return _made_no_difference(trials) or any(trial["sigma"] > row["probe/sigma"] for trial in trials)


def rules_out_smaller(row: Row) -> bool:
    """Return whether the probe tried smaller sigmas in vain, or found that sigma has no effect."""
    trials = tried(row)
    smaller = [trial for trial in trials if trial["sigma"] < row["probe/sigma"]]
    usable = any(trial["std"] and not trial["collapsed"] for trial in smaller)
    return _made_no_difference(trials) or (bool(smaller) and not usable)


def _made_no_difference(trials: list[Row]) -> bool:
    return len(trials) == 2 and all(trials[0][key] == trials[1][key] for key in ("reward", "std"))


def table(row: Row) -> tuple[list[tuple[str, ...]], str]:
    """Return a probe's table, with its heading, and a sentence that gives its conclusion."""
    lines: list[tuple[str, ...]] = [("sigma", "median", "spread", "")]
    for trial in (trials := tried(row)):
        sigma, reward, std, collapsed = trial.values()
        if std and sigma == row["probe/sigma"]:
            verdict = "chosen"
        elif collapsed:
            verdict = "collapsed"
        else:
            verdict = "" if std else "all alike"
        lines.append((f"{sigma:.3g}", "none" if reward is None else f"{reward:.4g}", f"{std:.3g}", verdict))
    found = any(line[-1] == "chosen" for line in lines)
    settings = ", ".join(
        f"method.{key} = {row[f'probe/{key}']:.3g}" for key in ("sigma", "lr") if f"probe/{key}" in row
    )
    verb = "chose" if found else "found no sigma at which members differ, and fell back on"
    if found and _made_no_difference(trials):
        verb = "found that sigma makes no difference yet, and kept"
    return lines, f"The probe {verb} {settings}, for {row['probe/samples']:,} samples."
