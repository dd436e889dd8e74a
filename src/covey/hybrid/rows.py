"""A hybrid's row of metrics."""

from covey.run.protocols import Row


def row(samples: int, own: Row, learners: Row) -> Row:
    """A learner of the user's own may log a name that the hybrid does too."""
    metrics = own | {f"learner_{name}" if name in own else name: x for name, x in learners.items()}
    return {"samples": samples} | {f"train/{key}": x for key, x in metrics.items()}
