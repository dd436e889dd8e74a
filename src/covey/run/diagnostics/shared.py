"""Checks for the faults that look the same for a policy and for a language model."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from covey.run import sigma_search
from covey.run.diagnostics.monitor import EARLY_STEPS, early_rows, lasting
from covey.run.protocols import Check, Checks, Row

_LONG_STRIDE, _WILD_STRIDE = 2, 5  # values of train/stride; the shipped recipes have 0.2 to 1.5
_AGREEMENT = 0.1
_FAR = 0.5  # a value of train/reach above which more noise would mostly saturate the actions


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
    """Return whether the first held-out reward exceeds the second by `errors` standard errors."""
    error = math.hypot(one["eval/stderr"], other["eval/stderr"])
    return bool(one["eval/reward"] - other["eval/reward"] > errors * error)


def could_raise_sigma(rows: Sequence[Row], too_large: Check | None = None) -> bool:
    """Return whether the probe, train/reach and the check `too_large` all allow a larger sigma."""
    if any(reach > _FAR for reach in values(rows, "train/reach")):
        return False
    if (probed := sigma_search.recorded(rows)) and sigma_search.rules_out_larger(probed):
        return False
    kept = list(rows)
    return not (too_large and any(too_large(kept[:end]) for end in range(2, len(kept) + 1)))


def could_lower_sigma(rows: Sequence[Row]) -> bool:
    return not ((probed := sigma_search.recorded(rows)) and sigma_search.rules_out_smaller(probed))


def try_sigma(rows: Sequence[Row], amount: str) -> str:
    """Advise trying `amount` of sigma, and also "auto" if the run had no probe."""
    return f"try {amount}" + ("" if sigma_search.recorded(rows) else ', or "auto"')


def no_signal(rows: Sequence[Row], unit: str, too_large: Check | None = None) -> str | None:
    """Check whether the members' ranking is mostly noise.

    `unit` names the setting for each member's episodes or prompts. `too_large` is the check on sigma.
    """
    agreements = values(early_rows(rows), "train/agreement")
    # One step's agreement is noisy, so the threshold is stricter before the last of the early steps.
    if len(agreements) < 5 or fmean(agreements) > _AGREEMENT - 0.04 * (EARLY_STEPS - rows[-1]["step"]):
        return None
    # A model that learned quickly has little left that tells its members apart.
    scored = [row for row in rows if row.get("eval/reward") is not None]
    if scored and _leads(scored[-1], scored[0], 2):
        return None
    sigma = ", or a larger method.sigma" if could_raise_sigma(rows, too_large) else ""
    return (
        f"Up to step {rows[-1]['step']} there is no signal: the members' ranking on one half of the {unit} "
        f"says little of that on the other (correlation {fmean(agreements):.2f} over {len(agreements)} "
        f"steps), so the updates are mostly noise. Try four times as many method.{unit}{sigma}, "
        "and check that the reward depends on what the model does."
    )


def long_strides(rows: Sequence[Row]) -> str | None:
    early_run = early_rows(rows)
    strides, rewards = values(early_run, "train/stride"), values(early_run, "train/reward")
    if not strides or (stride := fmean(strides)) < _LONG_STRIDE:
        return None
    fell = len(rewards) > 3 and max(rewards[-3:]) < rewards[0] - values(early_run, "train/std")[0]
    if not (fell or stride > _WILD_STRIDE):
        return None
    divisor = float(f"{2 * stride:.2g}")
    advice = f"Divide it by {divisor:g}."
    if (probed := sigma_search.recorded(rows)) and "probe/lr" in probed:
        # The recipe may say "auto" for both, and setting lr turns the default probe off, so give both values.
        lr, sigma = probed["probe/lr"] / divisor, probed["probe/sigma"]
        advice = f"Try method.lr = {lr:.2g}, with method.sigma = {sigma:.3g}."
    fall = f", and their reward has fallen from {rewards[0]:.3g} to {rewards[-1]:.3g}" if fell else ""
    return (
        f"At step {rows[-1]['step']} method.lr is too large: an update moves the weights {stride:.3g} times "
        f"as far as the members lie from them{fall}. {advice}"
    )


def overfitting(rows: Sequence[Row]) -> str | None:
    now = rows[-1]
    if now.get("eval/reward") is None:
        return None
    kept = list(rows)
    scored = [position for position, row in enumerate(kept[:-1]) if row.get("eval/reward") is not None]
    if not scored:
        return None
    position = max(scored, key=lambda position: kept[position]["eval/reward"])
    then, trained = kept[position], values(kept[position + 1 :], "train/reward")
    if not _leads(then, now, 3):
        return None
    if (half := len(trained) // 2) < 2:
        return None
    early, late = trained[:half], trained[-half:]
    error = math.hypot(stdev(early), stdev(late)) / math.sqrt(half)
    # Exploration keeps the training reward below the model's, so a rise that stays below it may only mean
    # less exploration.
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
