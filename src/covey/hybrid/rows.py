"""A hybrid's row of metrics."""

from covey.run.protocols import Row


def row(samples: int, own: Row, learners: Row) -> Row:
    """Prefix a learner's metric if the hybrid logs the same name, as a user's own learner may."""
    metrics = own | {f"learner_{name}" if name in own else name: x for name, x in learners.items()}
    return {"samples": samples} | {f"train/{key}": x for key, x in metrics.items()}
