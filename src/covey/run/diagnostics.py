"""Saying early, and once, when a run's metrics show that it cannot learn."""

import logging

from covey.run.protocols import Row

log = logging.getLogger(__name__)


def _flat(row: Row) -> str | None:
    if not row.get("train/flat") or _too_alike(row) or _scattered(row):
        return None
    if "train/variety" in row:
        return (
            f"At step {row['step']} the members' replies differed but their rewards did not (mean "
            f"{row['train/reward']:.6g}), so the weights did not move. If that is not the task's best, the "
            "reward ignores the reply or is out of the model's reach: check it, or try an easier setting, "
            "more method.prompts or a larger task.max_tokens."
        )
    return (
        f"At step {row['step']} every member had the same fitness (mean reward {row['train/reward']:.6g}), "
        "so the weights did not move. If that is not the task's best, members act too much alike or the "
        "reward ignores them: try a larger method.sigma or a denser reward, or method.shift = 0 if the "
        "reward is only for surviving."
    )


def _too_alike(row: Row) -> str | None:
    if row.get("train/variety") != 0:
        return None
    return (
        f"At step {row['step']} all members gave the same replies, so there was nothing to choose between. "
        "If these are not the task's best, method.sigma is too small: try ten times as much."
    )


def _scattered(row: Row) -> str | None:
    if row.get("train/scatter", 0) < 0.9:
        return None
    return (
        f"At step {row['step']} hardly any two members began a reply with the same token. Unless the prompts "
        "are that open, method.sigma is too large and has broken the model: try a tenth of it."
    )


def _failed(row: Row) -> str | None:
    if not row.get("train/failed"):
        return None
    return (
        f"At step {row['step']}, {row['train/failed']} of the episodes failed or gave NaN. "
        "Their members rank last, and train/failed counts them."
    )


class Diagnostics:
    def __init__(self) -> None:
        self._streaks = dict.fromkeys((_flat, _too_alike, _scattered, _failed), 0)

    def examine(self, row: Row) -> None:
        for check in list(self._streaks):
            finding = check(row)
            self._streaks[check] = self._streaks[check] + 1 if finding else 0
            # A step has few prompts, so one that is flat or wild is no news once a run is under way.
            patience = min(row["step"], 3) if "train/variety" in row and check is not _failed else 1
            if self._streaks[check] >= patience:
                log.warning(finding)
                del self._streaks[check]
