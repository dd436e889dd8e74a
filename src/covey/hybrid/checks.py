"""What a row of metrics shows to be wrong with a hybrid's run."""

from covey.run.protocols import Row


def diverged(row: Row) -> str | None:
    if not row["train/diverged"]:
        return None
    return (
        f"At step {row['step']}, the loss or the weights of {row['train/diverged']} of the members became "
        "NaN or infinite. They were replaced, and train/diverged counts them. If it goes on, lower the "
        "learning rate."
    )


def flat(row: Row) -> str | None:
    if not row["train/flat"]:
        return None
    return (
        f"At step {row['step']} the members all earned the same (mean reward {row['train/reward']:.6g}), so "
        "selection has nothing to go by. If that is not the task's best, try a denser reward or more noise."
    )
