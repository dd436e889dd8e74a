"""Estimates the update from a step's noise and advantages, for noise that is made from activations.

Plain ES adds up each member's whole draw, weighted by its advantage. Nearly all of that sum is noise that had
no bearing on any reward, and it piles up in the weights. This estimate leaves two kinds of it out.

- A token felt a draw only through its own features. So the update is fitted to move each token's outputs by
  its advantage times the noise that the token had, and to leave other features alone.
- Of that noise, what mostly decided the token was the part that raised its logit over its rival's.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey.llm.model.causal_lm import CausalLM
from covey.llm.search.activation_noise import NoiseShape

_RIDGE = 0.5  # a token that all the members share weighs 1
_INDIRECT = 0.1  # the share that is kept of the noise which can have acted only through later layers
_OVERRULED = 6.0  # a token that a scout was given counts as won by this many standard deviations of noise


class Trial(NamedTuple):
    """One member's tokens in a step, over all of its episodes."""

    features: Tensor  # [tokens, modules, rank]
    advantages: Tensor  # [tokens]
    margins: Tensor  # [tokens, modules, directions], from `margins`
    overruled: Tensor  # [tokens]: true for a token that a scout was given
    draw: Tensor  # [modules, rank, directions]


def margins(network: CausalLM, modules: Sequence[str], shape: NoiseShape, pairs: Tensor) -> Tensor:
    """Return how far each direction of each module raises a pair's first token over its second.

    Only the direct path to the logits counts, so a module outside the residual stream has zeros.
    """
    chosen, rivals = (network.token_directions(tokens) for tokens in pairs.T.tolist())
    difference, bases = chosen - rivals, shape.calibration.bases
    zeros = torch.zeros(len(pairs), len(bases[0]))
    return torch.stack(
        [difference @ x.T if network.writes(name) else zeros for name, x in zip(modules, bases, strict=True)],
        1,
    )


def fitted(shape: NoiseShape, trials: Iterable[Trial], directions: int) -> Tensor:
    """Return the update as a draw, by a ridge regression in which all the members together weigh 1."""
    gram = torch.zeros_like(shape.whitening)
    moment, count = gram.new_zeros(*gram.shape[:2], directions), 0
    for trial in trials:
        white = trial.features.float().transpose(0, 1) @ shape.whitening
        lengths = white.norm(dim=2, keepdim=True).clamp(min=1e-6)
        unit = white / lengths
        gram.baddbmm_(unit.mT, unit)
        if trial.advantages.any():
            noise = _decisive(unit @ trial.draw, trial.margins.transpose(0, 1), trial.overruled)
            # A word that failed a scout needs no lowering, since the model would not have chosen it.
            advantages = trial.advantages.where(~trial.overruled, trial.advantages.clamp(min=0))
            moment.baddbmm_(unit.mT, advantages[:, None] / lengths * noise)
        count += 1
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE * max(count, 1))
    solution: Tensor = torch.linalg.solve(gram, moment)
    return solution


def _decisive(noise: Tensor, margins: Tensor, overruled: Tensor) -> Tensor:
    """Keep the part of each token's noise that moved it against its rival, and a little of the rest.

    Both tensors are [modules, tokens, directions]. A module with no direct path to the logits keeps all.
    """
    unit = margins / torch.linalg.vector_norm(margins, dim=(0, 2), keepdim=True).clamp(min=1e-30)
    along = (noise * unit).sum((0, 2), keepdim=True)
    along[:, overruled] = _OVERRULED
    return torch.where(margins.any(2, keepdim=True), noise.lerp(along * unit, 1 - _INDIRECT), noise)
