"""The signs, in a run's metrics, that ES cannot teach a policy anything."""

import math
from collections.abc import Sequence

from covey.run import signs
from covey.run.diagnostics import lasting, opening
from covey.run.protocols import Checks, Row

_SATURATED = 0.9  # of train/reach; the shipped recipes have 0.05 to 0.7
_STILL = 0.015  # about a tenth of what published settings have


def _start(rows: Sequence[Row]) -> tuple[Row, Row] | None:
    """The untrained model's evaluation, and the step whose members lie around that model."""
    young = opening(rows)
    return (young[0], young[1]) if young and young[0]["eval/reward"] is not None else None


def _episode_spread(row: Row) -> float:
    return float(row["eval/stderr"] * math.sqrt(row["eval/episodes"]))


def _too_small(rows: Sequence[Row]) -> str | None:
    if not (start := _start(rows)):
        return None
    model, members = start
    if members.get("train/reach", 1) < _STILL:
        evidence = f"their actions differ from the model's by {members['train/reach']:.2g} of the limit"
    elif "train/reach" not in members and 0 < members["train/std"] < 1e-3 * _episode_spread(model):
        evidence = (
            f"their rewards spread by {members['train/std']:.2g}, and the model's own episodes by "
            f"{_episode_spread(model):.2g}"
        )
    else:
        return None
    return (
        f"At step 1 the members acted almost alike: {evidence}. method.sigma = {members['train/sigma']:.3g} "
        'is too small: try ten times as much, or "auto".'
    )


def _too_large(rows: Sequence[Row], blank: bool = False) -> str | None:
    if not (start := _start(rows)):
        return None
    model, members = start
    if members.get("train/reach", 0) > _SATURATED:
        evidence = f"their actions differ from the model's by {members['train/reach']:.2g} of the limit"
    elif blank and "train/reach" in members:
        return None  # a policy that does nothing can earn more by standing than any that tries
    elif model["eval/reward"] > max(3 * _episode_spread(model), 4 * members["train/reward"]):
        evidence = f"they earn {members['train/reward']:.3g}, and the model {model['eval/reward']:.3g}"
        if members["train/max"] > model["eval/reward"]:
            return None
    else:
        return None
    return (
        f"At step 1 the noise drowned the policy in its members: {evidence}. method.sigma = "
        f'{members["train/sigma"]:.3g} is too large: try a tenth of it, or "auto".'
    )


def _at_ceiling(rows: Sequence[Row]) -> str | None:
    if not (start := _start(rows)) or _too_large(rows):
        return None
    model, members = start
    level = not model["eval/stderr"] and members["train/max"] == model["eval/reward"]
    # A level reward of 0 or less is as likely that of a goal never reached.
    if (
        not (level and model["eval/reward"] > 0 < members["train/std"])
        or members.get("train/reach", 1) < _STILL
    ):
        return None
    return (
        f"The model seems to be at the task's ceiling already: every evaluation episode earned "
        f"{model['eval/reward']:.6g} before training, and at step 1 no member earned more. Try a harder "
        "task, as by task.args.max_episode_steps."
    )


def _flat(row: Row) -> str | None:
    if not row["train/flat"]:
        return None
    return (
        f"At step {row['step']} every member had the same fitness (mean reward {row['train/reward']:.6g}), "
        "so the weights did not move. If that is not the task's ceiling, members act too much alike or "
        "the reward ignores them: try a larger method.sigma or a denser reward, or method.shift = 0 if "
        "the reward is only for surviving."
    )


ES: Checks = {
    "sigma too small": _too_small,
    "sigma too large": _too_large,
    "lr too large": lambda rows: None if _too_small(rows) else signs.long_strides(rows),
    "at the ceiling": _at_ceiling,
    "no signal": lambda rows: signs.no_signal(rows, "episodes"),
    "flat rewards": lasting(_flat),
    **signs.FAILURES,
    **signs.HELD_OUT,
}
ES_FROM_BLANK: Checks = {**ES, "sigma too large": lambda rows: _too_large(rows, blank=True)}
