"""How far a model has drifted from its base model."""

import math
from collections.abc import Sequence
from statistics import fmean

from covey.llm.engine import Engine, Members
from covey.llm.episodes import Turn


def kl_to_base(engine: Engine, turns: Sequence[Turn]) -> float | None:
    """The mean of exp(d) - d - 1 over the replies' tokens, where d = log p_base - log p_model."""
    turns = [turn for turn in turns if turn.completion.tokens]
    base = engine.log_probs(Members({}), [(turn.prompt, turn.completion.tokens) for turn in turns])
    gaps = [
        theirs - ours
        for turn, log_probs in zip(turns, base, strict=True)
        for theirs, ours in zip(log_probs, turn.completion.log_probs, strict=True)
    ]
    kl = fmean(math.expm1(min(gap, 700)) - gap for gap in gaps) if gaps else math.nan
    return kl if math.isfinite(kl) else None
