"""How far a model has drifted from its base model."""

import math
from collections.abc import Sequence
from statistics import fmean

from covey.llm.engine import Engine, Members
from covey.llm.episodes import Turn
from covey.llm.vllm_engine import VllmEngine


def kl_to_base(engine: Engine | VllmEngine, model: Members, turns: Sequence[Turn]) -> float | None:
    """The mean of exp(d) - d - 1 over the replies' tokens, where d = log p_base - log p_model."""
    turns = [turn for turn in turns if turn.completion.tokens]
    pairs = [(turn.prompt, turn.completion.tokens) for turn in turns]
    own = [turn.completion.log_probs for turn in turns]
    both = engine.log_probs(Members({}), pairs), own if all(own) else engine.log_probs(model, pairs)
    gaps = [theirs - ours for turn in zip(*both, strict=True) for theirs, ours in zip(*turn, strict=True)]
    kl = fmean(math.expm1(min(gap, 700)) - gap for gap in gaps) if gaps else math.nan
    return kl if math.isfinite(kl) else None
