"""The faults that look the same in a policy's metrics as in a language model's."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from covey.run import sigma_search
from covey.run.diagnostics.monitor import OPENING, lasting, opening
from covey.run.protocols import Check, Checks, Row

_LONG_STRIDE, _WILD_STRIDE = 2, 5  # the shipped recipes take 0.2 to 1.5
_AGREEMENT = 0.1
_FAR = 0.5  # of train/reach; more noise would mostly hold the actions at their limits


def _members_failed(row: Row) -> str | None:
    if not row.get("train/failed"):
        return None
    return (
        f"At step {row['step']}, {row['train/failed']} of the episodes failed or gave NaN. "
        "Their members rank last, and train/failed counts them."
    )


def values(rows: Sequence[Row], key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None]


def _leads(one: Row, other: Row, errors: float) -> bool:
    """Whether the first held-out reward is above the second by that many standard errors."""
    error = math.hypot(one["eval/stderr"], other["eval/stderr"])
    return bool(one["eval/reward"] - other["eval/reward"] > errors * error)


def could_raise_sigma(rows: Sequence[Row], too_large: Check | None = None) -> bool:
    """Whether nothing speaks against it: not the probe, the members' reach, or the check `too_large`."""
    if any(reach > _FAR for reach in values(rows, "train/reach")):
        return False
    if (probed := sigma_search.recorded(rows)) and sigma_search.rules_out_larger(probed):
        return False
    kept = list(rows)
    return not (too_large and any(too_large(kept[:end]) for end in range(2, len(kept) + 1)))


def could_lower_sigma(rows: Sequence[Row]) -> bool:
    return not ((probed := sigma_search.recorded(rows)) and sigma_search.rules_out_smaller(probed))


def try_sigma(rows: Sequence[Row], amount: str) -> str:
    """The advice to try that much sigma, and to probe for it if the run has not."""
    return f"try {amount}" + ("" if sigma_search.recorded(rows) else ', or "auto"')


def no_signal(rows: Sequence[Row], unit: str, too_large: Check | None = None) -> str | None:
    """`unit` is the setting that says how much each member plays. `too_large` is the check on sigma."""
    agreements = values(opening(rows), "train/agreement")
    # One step's figure is noisy, so before the last chance the evidence must be stronger.
    if len(agreements) < 5 or fmean(agreements) > _AGREEMENT - 0.04 * (OPENING - rows[-1]["step"]):
        return None
    # A quick learner has little left to tell its members apart by.
    scored = [row for row in rows if row.get("eval/reward") is not None]
    if scored and _leads(scored[-1], scored[0], 2):
        return None
    sigma = ", or a larger method.sigma" * could_raise_sigma(rows, too_large)
    return (
        f"Up to step {rows[-1]['step']} there is no signal: the members' ranking on one half of the {unit} "
        f"says little of that on the other (correlation {fmean(agreements):.2f} over {len(agreements)} "
        f"steps), so the updates are mostly noise. Try four times as many method.{unit}{sigma}, "
        "and check that the reward depends on what the model does."
    )


def long_strides(rows: Sequence[Row]) -> str | None:
    young = opening(rows)
    strides, rewards = values(young, "train/stride"), values(young, "train/reward")
    if not strides or (stride := fmean(strides)) < _LONG_STRIDE:
        return None
    fell = len(rewards) > 3 and max(rewards[-3:]) < rewards[0] - values(young, "train/std")[0]
    if not (fell or stride > _WILD_STRIDE):
        return None
    divisor = float(f"{2 * stride:.2g}")
    advice = f"Divide it by {divisor:g}."
    if (probed := sigma_search.recorded(rows)) and "probe/lr" in probed:
        # The recipe may say only "auto" for both, and an lr that is set turns the default probe off.
        lr, sigma = probed["probe/lr"] / divisor, probed["probe/sigma"]
        advice = f"Try method.lr = {lr:.2g}, with method.sigma = {sigma:.3g}."
    return (
        f"At step {rows[-1]['step']} method.lr is too large: an update moves the weights {stride:.3g} times "
        "as far as the members lie from them"
        + f", and their reward has fallen from {rewards[0]:.3g} to {rewards[-1]:.3g}" * fell
        + f". {advice}"
    )


def overfitting(rows: Sequence[Row]) -> str | None:
    now = rows[-1]
    if now.get("eval/reward") is None:
        return None
    kept = list(rows)
    scored = [place for place, row in enumerate(kept[:-1]) if row.get("eval/reward") is not None]
    if not scored:
        return None
    place = max(scored, key=lambda place: kept[place]["eval/reward"])
    then, trained = kept[place], values(kept[place + 1 :], "train/reward")
    if not _leads(then, now, 3):
        return None
    if (half := len(trained) // 2) < 2:
        return None
    early, late = trained[:half], trained[-half:]
    error = math.hypot(stdev(early), stdev(late)) / math.sqrt(half)
    # Exploration keeps training's reward under the model's, so a rise below that may be only less of it.
    if fmean(late) - fmean(early) <= 2 * error or fmean(late) <= then["eval/reward"]:
        return None
    return (
        f"From step {then['step']} to step {now['step']}, training reward rose from {fmean(early):.3g} to "
        f"{fmean(late):.3g} while held-out reward fell from {then['eval/reward']:.3g} to "
        f"{now['eval/reward']:.3g}. The model is overfitting what it trains on: try more varied training "
        "problems or start states, or a smaller budget. --best selects the earlier model."
    )


FAILURES: Checks = {"episodes failed": lasting(_members_failed)}
HELD_OUT: Checks = {"held-out reward falls": overfitting}
