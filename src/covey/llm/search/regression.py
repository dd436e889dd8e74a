"""Estimates the update from a step's noise and advantages, for noise that is made from activations.

Plain ES adds up each member's whole draw, weighted by its advantage. Nearly all of that sum is noise that had
no bearing on any reward, and it piles up in the weights. This estimate leaves two kinds of it out.

- A token felt a draw only through its own features. So the update is fitted to move each token's outputs by
  its advantage times the noise that the token had, and to leave other features alone.
- Of that noise, what mostly decided the token was how far it raised the token's logit over its rival's. So
  the update makes that change in the way that disturbs other logits least, and keeps a little of the rest.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey.llm.search.activation_noise import NoiseShape

_RIDGE = 0.5  # a token that all the members share weighs 1
_INDIRECT = 0.1  # the share that is kept of the noise which can have acted only through later layers
_OVERRULED = 15.0  # a token that a scout was given counts as won by this many standard deviations of noise


class Trial(NamedTuple):
    """One member's tokens in a step, over all of its episodes."""

    features: Tensor  # [tokens, modules, rank]
    advantages: Tensor  # [tokens]
    margins: (
        Tensor  # [tokens, width]: the gradient, in the residual stream, of a token's logit less its rival's
    )
    overruled: Tensor  # [tokens]: true for a token that a scout was given
    draw: Tensor  # [modules, rank, directions]


def fitted(shape: NoiseShape, trials: Iterable[Trial], writers: Sequence[bool]) -> list[Tensor]:
    """Return the change of each module's up factor, for a sigma of 1.

    This is a ridge regression in which all the members together weigh 1. `writers` says which modules add to
    the residual stream. The others have no direct path to the logits, so all of their noise is kept.
    """
    bases, _, crowded = shape.calibration
    direct = [index for index, writes in enumerate(writers) if writes]
    gram, count = torch.zeros_like(shape.whitening), 0
    whole, decisive = (
        gram.new_zeros(*gram.shape[:2], len(bases[0])),
        gram.new_zeros(len(direct), gram.shape[1], crowded.shape[1]),
    )
    for trial in trials:
        white = trial.features.float().transpose(0, 1) @ shape.whitening
        lengths = white.norm(dim=2, keepdim=True).clamp(min=1e-6)
        unit, count = white / lengths, count + 1
        gram.baddbmm_(unit.mT, unit)
        if (used := trial.advantages != 0).any():
            noise = unit[:, used] @ trial.draw
            weighted = (trial.advantages[:, None] / lengths * unit)[:, used].mT
            whole.baddbmm_(weighted, noise)
            if direct:
                slopes = torch.stack([trial.margins[used] @ bases[index].T for index in direct])
                moves = _decisive(noise[direct], slopes, trial.margins[used], trial.overruled[used], crowded)
                decisive += weighted[direct] @ moves
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE * max(count, 1))
    moments = [part @ basis for part, basis in zip(whole, bases, strict=True)]
    sizes = torch.tensor([bases[index].norm() for index in direct])
    for index, part, share in zip(direct, decisive, sizes / sizes.sum().clamp(min=1e-30), strict=True):
        moments[index].lerp_(share * part, 1 - _INDIRECT)
    return [*map(torch.matmul, torch.linalg.solve(gram, shape.whitening, left=False), moments)]


def _decisive(noise: Tensor, slopes: Tensor, margins: Tensor, overruled: Tensor, crowded: Tensor) -> Tensor:
    """Return a move in the residual stream that changes each token's margin as much as its noise did.

    Of all such moves, it is about the one that changes the other tokens' logits least. `noise` and `slopes`
    are [modules, tokens, directions], and `slopes` says how far each direction changes a margin.
    """
    deviations = torch.linalg.vector_norm(slopes, dim=(0, 2))
    changes = torch.where(overruled, _OVERRULED * deviations, (noise * slopes).sum((0, 2)))
    moves = margins - margins @ crowded.T @ crowded
    return moves * (changes / (moves * margins).sum(1).clamp(min=1e-30))[:, None]
