"""How far a model has drifted from its base model."""

import math
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

from covey.llm.engine.protocol import Engine, Members
from covey.llm.rollout.episodes import Turn


def kl_to_base(engine: Engine, model: Members, turns: Sequence[Turn]) -> float | None:
    """Return the mean of exp(d) - d - 1 over the replies' tokens, where d = log p_base - log p_model.

    With task.choices, both models are restricted to the allowed tokens, and forced tokens are left out.
    """
    turns = [turn for turn in turns if turn.completion.tokens]
    to_score = [turn.to_score() for turn in turns]
    base, own = engine.log_probs(Members({}), to_score), [turn.completion.log_probs for turn in turns]
    if not all(own):  # vLLM gives none for a reply that was sampled at a temperature other than 1
        own = engine.log_probs(model, to_score)
    gaps = [theirs - ours for theirs, ours in zip(chain(*base), chain(*own), strict=True)]
    kl = fmean(math.expm1(min(gap, 700)) - gap for gap in gaps) if gaps else math.nan
    return kl if math.isfinite(kl) else None
