"""The signs, in a step's metrics, that a method cannot teach a language model anything."""

from covey.run.diagnostics import members_failed
from covey.run.protocols import Check, Row


def _flat(row: Row) -> str | None:
    if not row["train/flat"] or _too_alike(row) or _scattered(row):
        return None
    return (
        f"At step {row['step']} the members' replies differed but their rewards did not (mean "
        f"{row['train/reward']:.6g}), so the weights did not move. If that is not the task's best, the "
        "reward ignores the reply or is out of the model's reach: check it, or try an easier setting, "
        "more method.prompts or a larger task.max_tokens."
    )


def _too_alike(row: Row) -> str | None:
    if row["train/variety"]:
        return None
    return (
        f"At step {row['step']} all members gave the same replies, so there was nothing to choose between. "
        "If these are not the task's best, method.sigma is too small: try ten times as much."
    )


def _scattered(row: Row) -> str | None:
    if row["train/scatter"] < 0.9:
        return None
    return (
        f"At step {row['step']} hardly any two members began a reply with the same token. Unless the prompts "
        "are that open, method.sigma is too large and has broken the model: try a tenth of it."
    )


def _unmoved(row: Row) -> str | None:
    if row.get("train/moved") != 0:
        return None
    return (
        f"At step {row['step']} the update was too small to move any code. If train/moved stays 0, raise "
        "method.lr: a larger method.population needs a larger one."
    )


def why_no_update(row: Row) -> str:
    if row["train/diverged"]:
        return 'A gradient was NaN or infinite. Lower method.lr, or use model.dtype = "float32".'
    if row["train/qualified"]:
        return (
            "Every reply of the qualified groups was left out of the loss. Raise task.max_tokens, or turn "
            "off method.mask_truncated."
        )
    return f"None of {row['train/groups']} groups qualified. {_why_unqualified(row)}"


def _why_unqualified(row: Row) -> str:
    if row["train/reward"] is None:
        return "Every episode failed, or earned None or NaN. Check the reward, and method.lr."
    if not row["train/variety"]:
        return (
            f"Each group's replies are all the same (entropy {row['train/entropy'] or 0:.2g}, reward "
            f"{row['train/reward']:.6g}). If that is not the task's best, the model has collapsed: try a "
            "lower method.lr, a higher method.temperature, or joint."
        )
    return (
        f"Each group's replies differ, but its rewards do not (mean {row['train/reward']:.6g}). If that is "
        "not the task's best, the reward ignores the reply or is out of the model's reach: check it, or try "
        "an easier setting, a larger method.group or task.max_tokens, or joint."
    )


def _no_update(row: Row) -> str | None:
    if row["train/updates"] or row["train/diverged"]:
        return None
    return f"At step {row['step']} the weights did not move. {why_no_update(row)}"


def _diverged(row: Row) -> str | None:
    if not row["train/diverged"]:
        return None
    return (
        f"At step {row['step']} a gradient was NaN or infinite, and its update was left out. If "
        'train/diverged goes on counting those, lower method.lr or use model.dtype = "float32".'
    )


def taken_over(row: Row) -> str | None:
    if row.get("train/qualified") != 0:
        return None
    return (
        f"At step {row['step']} none of DAPO's {row['train/groups']} groups qualified, so ES took the step. "
        "It will for as long as that lasts, and train/es shows when."
    )


# A step has few prompts, so one that is flat or wild is no news once a run is under way.
ES: dict[Check, int] = dict.fromkeys((_flat, _too_alike, _scattered, _unmoved), 3)
DAPO: dict[Check, int] = dict.fromkeys((_no_update, _diverged, members_failed), 1)
