"""Checks that find, in a run's metrics, why ES cannot train a policy."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from covey.run.diagnostics import shared
from covey.run.diagnostics.monitor import EARLY_STEPS, early_rows
from covey.run.protocols import Check, Checks, Row

_SATURATED = 0.9  # a value of train/reach; the shipped recipes have 0.05 to 0.7
_TOO_SIMILAR = 0.015  # about a tenth of the train/reach that published settings give


def _first_rows(rows: Sequence[Row]) -> tuple[Row, Row] | None:
    """Return the rows of step 0, which evaluates the untrained model, and step 1, which perturbs it."""
    early = early_rows(rows)
    return (early[0], early[1]) if early and early[0]["eval/reward"] is not None else None


def _episode_spread(row: Row) -> float:
    return float(row["eval/stderr"] * math.sqrt(row["eval/episodes"]))


def _too_small(rows: Sequence[Row]) -> str | None:
    if not (start := _first_rows(rows)):
        return None
    model, members = start
    if members.get("train/reach", 1) < _TOO_SIMILAR:
        evidence = f"their actions differ from the model's by {members['train/reach']:.2g} of the limit"
    elif "train/reach" not in members and 0 < members["train/std"] < 1e-3 * _episode_spread(model):
        evidence = (
            f"their rewards spread by {members['train/std']:.2g}, and the model's own episodes by "
            f"{_episode_spread(model):.2g}"
        )
    else:
        return None
    if not shared.could_raise_sigma(rows):
        return None  # the probe has shown that the task tolerates no more noise
    return (
        f"At step 1 the members acted almost alike: {evidence}. method.sigma = {members['train/sigma']:.3g} "
        f"is too small: {shared.try_sigma(rows, 'ten times as much')}."
    )


def _too_large(rows: Sequence[Row], blank: bool = False) -> str | None:
    if not (start := _first_rows(rows)) or not shared.could_lower_sigma(rows):
        return None
    model, members = start
    if members.get("train/reach", 0) > _SATURATED:
        evidence = f"their actions differ from the model's by {members['train/reach']:.2g} of the limit"
    elif blank and "train/reach" in members:
        return None  # a policy that stands still can earn more than any that tries to move
    elif model["eval/reward"] > max(3 * _episode_spread(model), 4 * members["train/reward"]):
        evidence = f"they earn {members['train/reward']:.3g}, and the model {model['eval/reward']:.3g}"
        if members["train/max"] > model["eval/reward"]:
            return None
    else:
        return None
    return (
        f"At step 1 the noise drowned the policy in its members: {evidence}. method.sigma = "
        f"{members['train/sigma']:.3g} is too large: {shared.try_sigma(rows, 'a tenth of it')}."
    )


def _at_ceiling(rows: Sequence[Row]) -> str | None:
    if not (start := _first_rows(rows)) or _too_large(rows):
        return None
    model, members = start
    all_equal = not model["eval/stderr"] and members["train/max"] == model["eval/reward"]
    # Equal rewards of 0 or less may as well mean that the goal was never reached.
    if (
        not (all_equal and model["eval/reward"] > 0 and members["train/std"] > 0)
        or members.get("train/reach", 1) < _TOO_SIMILAR
    ):
        return None
    return (
        f"The model seems to be at the task's ceiling already: every evaluation episode earned "
        f"{model['eval/reward']:.6g} before training, and at step 1 no member earned more. Try a harder "
        "task, as by task.args.max_episode_steps."
    )


def _flat(rows: Sequence[Row], too_large: Check, shift: float, scaleless: bool) -> str | None:
    if not (row := rows[-1]).get("train/flat"):
        return None
    first, sigma = shared.values(rows, "train/sigma")[0], row["train/sigma"]
    if shift and row["train/std"] > 1e-9 * abs(row["train/reward"]):
        advice = (
            f"Their rewards did differ, but only by the {shift:g} for each step that method.shift takes off. "
            "If the reward is only for surviving, set method.shift = 0."
        )
    elif sigma < first / 100:
        advice = (
            f"Sigma has shrunk to {sigma:.3g}, so the search has converged. To search further, start a new "
            "run from this one with model.init."
        )
    else:
        # Once step 1 has left the remembered rows, the probe's result is unknown.
        early, unmoved = rows[0]["step"] <= 1, all(shared.values(rows, "train/flat"))
        grown = sigma > 2 * first  # then members tie because their actions are saturated
        could_raise = early and not (grown or (scaleless and unmoved))
        could_raise = could_raise and shared.could_raise_sigma(rows, too_large)
        advice = "If that is not the task's ceiling, " + (
            "members act too much alike or the reward ignores them: try a larger method.sigma or a denser "
            "reward."
            if could_raise
            else "the reward does not tell what they do apart: try a denser reward, or more members by "
            "method.population."
        )
    return (
        f"At step {row['step']} every member had the same fitness (mean reward {row['train/reward']:.6g}), "
        f"so the weights did not move. {advice}"
    )


def _ran_away(rows: Sequence[Row], most_sigma: Callable[[], float]) -> str | None:
    if (sigma := rows[-1].get("train/sigma", 0)) < most_sigma() / 2:
        return None
    return (
        f"By step {rows[-1]['step']} sigma has grown to {sigma:.3g}, and it may not grow past "
        f"{most_sigma():.3g}. It grows unchecked when larger weights cost no reward, as when actions sit at "
        "their limits or rewards are mostly noise. If the score has stopped rising, try more "
        'method.episodes, or a method with a fixed sigma, such as "ars".'
    )


def _always_flat(rows: Sequence[Row]) -> str | None:
    flat = shared.values(rows, "train/flat")
    if rows[-1]["step"] != EARLY_STEPS or not all(flat):
        return None
    return (
        f"Up to step {EARLY_STEPS} all members had the same fitness (mean reward "
        f"{rows[-1]['train/reward']:.6g}), at every size of noise, so the weights have not moved. If that is "
        "not the task's ceiling, the reward does not tell what they do apart: try a denser reward, or more "
        "members by method.name=auto-es method.population=256."
    )


# auto-es mends its own settings, so only faults of the task are left.
AUTO: Checks = {"flat rewards": _always_flat, **shared.FAILURES}


def of_es(blank: bool, scaleless: bool, shift: float, most_sigma: Callable[[], float] | None) -> Checks:
    """Return the checks for one ES run.

    A `blank` policy has learned nothing yet. The members of a `scaleless` policy act the same at any sigma
    until its first update. `most_sigma` returns the upper limit of sigma, for a method that adapts it.
    """
    too_large = partial(_too_large, blank=blank)
    return {
        "sigma too small": lambda rows: None if scaleless else _too_small(rows),
        "sigma too large": lambda rows: None if scaleless else too_large(rows),
        "lr too large": lambda rows: None if _too_small(rows) else shared.long_strides(rows),
        "at the ceiling": _at_ceiling,
        "no signal": partial(shared.no_signal, unit="episodes", too_large=too_large),
        "flat rewards": partial(_flat, too_large=too_large, shift=shift, scaleless=scaleless),
        **({"sigma ran away": partial(_ran_away, most_sigma=most_sigma)} if most_sigma else {}),
        **shared.FAILURES,
        **shared.HELD_OUT,
    }
