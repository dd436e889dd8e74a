"""A learner as a JAX pytree, whose leaves are its float settings."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from covey.lazy import jax

if TYPE_CHECKING:
    from covey.rl.learner import Learner


@cache
def register(cls: type[Learner]) -> None:
    """Register on first use. Doing so at class creation would make checking a recipe import JAX."""
    names = _leaves(cls)
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda learner: (
            [(jax.tree_util.GetAttrKey(x), getattr(learner, x)) for x in names],
            _Static(learner),
        ),
        lambda static, leaves: static.learner.model_copy(update=dict(zip(names, leaves, strict=True))),
    )


@cache
def _leaves(cls: type[Learner]) -> list[str]:
    return [name for name, field in cls.model_fields.items() if field.annotation is float]


class _Static:
    """Everything in a learner except its leaves."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner.model_copy(update=dict.fromkeys(_leaves(type(learner))))

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, _Static) and self.learner.actor is other.learner.actor
        return same and vars(self.learner) == vars(other.learner)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return id(self.learner.actor)
