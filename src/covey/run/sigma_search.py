"""method.sigma = "auto": trying a ladder of sigmas before the first step, and picking one."""

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

from covey.run.protocols import Row

STEPS = 4  # whose episodes the probe may play; broken members reply at length, so it can cost five
_COARSE = (0, -2, 2, -4, 4)  # the first rungs, in doublings of the method's default
_BEYOND = 3  # doublings past an end of the ladder
_FEWEST_MEMBERS = 4


class SigmaTrial(NamedTuple):
    sigma: float
    reward: float | None  # the median member's; None if most of them failed
    mean: float  # of fitness, over the members
    std: float
    collapsed: bool
    samples: int
    floor: float = 0.0  # the reward that counts as nothing

    @classmethod
    def of(cls, sigma: float, rewards: Any, fitness: Any, collapsed: bool, samples: int) -> "SigmaTrial":
        """From NumPy arrays by member, with NaN for one that failed."""
        whole = fitness[sound := fitness == fitness]
        if 2 * len(whole) < len(fitness):
            return cls(sigma, None, -math.inf, 0.0, True, samples)
        std = float(whole.std()) if whole.max() > whole.min() else 0.0
        return cls(sigma, median(rewards[sound].tolist()), float(whole.mean()), std, collapsed, samples)

    def has_collapsed(self, lowest: "SigmaTrial", blank: bool) -> bool:
        """The rung with the least noise stands for the model."""
        if self.collapsed or self.reward is None or lowest.reward is None:
            return True
        if blank:
            return abs(self.reward) < lowest.reward / 10
        floor = min(self.floor, lowest.floor)
        little_left = self.reward - floor < (lowest.reward - floor) / 10 > 0
        return self.mean + self.std < lowest.mean - lowest.std or little_left


def members(population: int) -> int:
    """Of each rung: half of a large population, in whole pairs."""
    return min(population, max(_FEWEST_MEMBERS, population // 4 * 2))


def search_sigma(
    play: Callable[[float], SigmaTrial],
    default: float,
    count: int,
    margin: float = 0,
    blank: bool = False,
    stop_early: bool = True,
) -> tuple[list[SigmaTrial], float]:
    """Up to `count` rungs, in order, and the sigma to use. After a coarse pass they close in on the best.

    The choice lies `margin` doublings under that, where the last rung tries it. A `blank` model has
    learned nothing, so any move may cost it a little: its members have collapsed only if they earn nothing.
    With `stop_early`, two first rungs that score the same show that sigma makes no difference.
    """
    rungs: dict[float, SigmaTrial] = {}
    while len(rungs) < count:
        height = _COARSE[len(rungs)] if len(rungs) < len(_COARSE) else _next(rungs)
        if len(rungs) == count - 1 and (best := _best(rungs)) is not None and best - margin not in rungs:
            height = best - margin
        rungs[height] = play(float(f"{default * 2**height:.3g}"))
        if stop_early and len(rungs) == 2 and _indifferent(*rungs.values()):
            return sorted(rungs.values()), rungs[0].sigma
        lowest = rungs[min(rungs)]
        edge = min((at for at, x in rungs.items() if x.has_collapsed(lowest, blank)), default=math.inf)
        rungs |= {at: x._replace(collapsed=True) for at, x in rungs.items() if at >= edge}
    if (best := _best(rungs)) is None:
        return sorted(rungs.values()), _fallback(rungs, default)
    usable = [height for height, rung in rungs.items() if rung.std and not rung.collapsed] or [best]
    return sorted(rungs.values()), rungs[min(usable, key=lambda at: abs(at + margin - best))].sigma


def _fallback(rungs: dict[float, SigmaTrial], default: float) -> float:
    """Where members differ at no sigma, the default stays, unless they did better under a smaller one."""
    lowest = rungs[min(rungs)]
    if rungs[0].mean >= lowest.mean:
        return default
    return max(rung.sigma for height, rung in rungs.items() if height < 0 and rung.mean >= lowest.mean)


def _indifferent(one: SigmaTrial, other: SigmaTrial) -> bool:
    """As when a policy that starts from zero takes its largest output, which no scale changes."""
    return one.std > 0 and (one.mean, one.std) == (other.mean, other.std) and not one.collapsed


def _best(rungs: dict[float, SigmaTrial]) -> float | None:
    """The most noise that sound members bear: it explores most, and its lr is the largest."""
    differing = {height: rung for height, rung in rungs.items() if rung.std}
    if not (sound := {height: rung.std for height, rung in differing.items() if not rung.collapsed}):
        return min(differing, default=None)
    return max(height for height, std in sound.items() if std >= max(sound.values()) / 3)


def _next(rungs: dict[float, SigmaTrial]) -> float:
    if (best := _best(rungs)) is None or rungs[best].collapsed:
        above = min((height for height, rung in rungs.items() if rung.collapsed), default=math.inf)
        below = max((height for height in rungs if height < above), default=-math.inf)
    else:
        below, above = best, min((height for height in rungs if height > best), default=math.inf)
    if math.isinf(above - below):
        return above - _BEYOND if math.isinf(below) else below + _BEYOND
    return (below + above) / 2


def row(rungs: list[SigmaTrial], method: Any, extra_samples: int = 0) -> Row:
    """What the first step's row says of the probe. `method` has been given the choice."""
    figures = {"sigma": method.sigma, "samples": extra_samples + sum(rung.samples for rung in rungs)}
    figures |= {"lr": method.lr} if hasattr(method, "lr") else {}
    for number, rung in enumerate(rungs):
        shown = {
            "sigma": rung.sigma,
            "reward": rung.reward,
            "std": rung.std,
            "collapsed": int(rung.collapsed),
        }
        figures |= {f"{number}/{name}": x for name, x in shown.items()}
    return {f"probe/{key}": x for key, x in figures.items()}


def tried(row: Row) -> list[Row]:
    """The rungs that a row records, from the smallest sigma up."""
    rungs: list[Row] = []
    while f"{(prefix := f'probe/{len(rungs)}/')}sigma" in row:
        rungs.append({key: row[prefix + key] for key in ("sigma", "reward", "std", "collapsed")})
    return rungs


def recorded(rows: Sequence[Row]) -> Row | None:
    """The row that has the probe's figures, if a probe ran."""
    return next((row for row in rows if "probe/sigma" in row), None)


def rules_out_larger(row: Row) -> bool:
    """Whether the probe has passed over a larger sigma than it chose, or found that sigma changes nothing."""
    rungs = tried(row)
    return _made_no_difference(rungs) or any(rung["sigma"] > row["probe/sigma"] for rung in rungs)


def rules_out_smaller(row: Row) -> bool:
    """Whether the probe has tried smaller sigmas than it chose, and none gave sound members that differ."""
    rungs = tried(row)
    smaller = [rung for rung in rungs if rung["sigma"] < row["probe/sigma"]]
    usable = any(rung["std"] and not rung["collapsed"] for rung in smaller)
    return _made_no_difference(rungs) or (bool(smaller) and not usable)


def _made_no_difference(rungs: list[Row]) -> bool:
    return len(rungs) == 2 and all(rungs[0][key] == rungs[1][key] for key in ("reward", "std"))


def table(row: Row) -> tuple[list[tuple[str, ...]], str]:
    """The lines of a row's probe, under their heading, and its conclusion."""
    lines: list[tuple[str, ...]] = [("sigma", "median", "spread", "")]
    for rung in (rungs := tried(row)):
        sigma, reward, std, collapsed = rung.values()
        chosen = "chosen" * (sigma == row["probe/sigma"])
        verdict = chosen if std and chosen else "collapsed" if collapsed else "" if std else "all alike"
        lines.append((f"{sigma:.3g}", "none" if reward is None else f"{reward:.4g}", f"{std:.3g}", verdict))
    found = any(line[-1] == "chosen" for line in lines)
    settings = ", ".join(
        f"method.{key} = {row[f'probe/{key}']:.3g}" for key in ("sigma", "lr") if f"probe/{key}" in row
    )
    verb = "chose" if found else "found no sigma at which members differ, and fell back on"
    if found and _made_no_difference(rungs):
        verb = "found that sigma makes no difference yet, and kept"
    return lines, f"The probe {verb} {settings}, for {row['probe/samples']:,} samples."
