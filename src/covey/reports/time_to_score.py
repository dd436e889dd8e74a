"""How long runs took to reach a score. A run that has not reached it counts as taking for ever."""

import math
from typing import NamedTuple

from covey.reports.groups import Comparison
from covey.reports.runs import Run

COSTS = ("seconds", "samples")
_SHARE = 0.9  # of the leading group's gain, where nothing names a score


class Target(NamedTuple):
    score: float
    origin: str


def cost(run: Run, score: float, counter: str) -> float:
    """Return `counter` at the first evaluation that reached `score` with no failed episode, or infinity."""
    reached = (row for row in run.evaluations if row["eval/reward"] >= score and not row.get("eval/failed"))
    return next((row[counter] for row in reached), math.inf)


def budgeted(comparison: Comparison) -> Target | None:
    """Return the lowest budget.reward, which no run was stopped short of."""
    stops = [run.budget.reward for run in comparison.runs if run.trains and run.budget.reward is not None]
    return Target(min(stops), "the runs' budget.reward") if stops else None


def target(comparison: Comparison, score: float | None) -> Target | None:
    """Return the score that the user gave, or else the runs' own, or else one near the leading group's."""
    if not (groups := [group for group in comparison.groups if group.trains]):
        return None
    if score is not None:
        return Target(score, "as given")
    if own := budgeted(comparison):
        return own
    before, after = groups[0].mean("eval/reward", before=True), groups[0].mean("eval/reward")
    if before is None or after is None or after <= before:
        return None
    gain = after - before
    near = round(before + _SHARE * gain, 2 - math.floor(math.log10(gain)))
    return Target(near, f"{_SHARE:.0%} of the way from the leading settings' first reward to their last")


def cut_short(comparison: Comparison, score: float) -> list[str]:
    """Return a warning if any run was stopped by a budget.reward below `score`."""
    stopped = [
        run
        for run in comparison.runs
        if run.budget.reward is not None
        and cost(run, run.budget.reward, "step") < cost(run, score, "step") == math.inf
    ]
    warning = (
        f"On {comparison.title}, budget.reward stopped {len(stopped)} of the runs below the score of "
        f"{score:g}. They count as not reaching it."
    )
    return [warning] if stopped else []
