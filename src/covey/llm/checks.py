"""The signs, in a step's metrics, that ES cannot teach a language model anything."""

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


# A step has few prompts, so one that is flat or wild is no news once a run is under way.
CHECKS: dict[Check, int] = dict.fromkeys((_flat, _too_alike, _scattered), 3)
