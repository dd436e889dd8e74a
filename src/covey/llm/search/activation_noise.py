"""Noise on a module's output that is made from the model's own activations, and so needs no tuning.

An adapter's down factors stay fixed, and turn a module's input into a token's *features*. Member m adds
sigma * unit(features @ whitening) @ draw[m] @ basis to the module's output, with a standard normal draw.
The whitening spreads the features over all directions, so that what is learned on one problem changes little
on a different one. The basis holds the output's usual directions, at the output's usual size.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from covey.llm.search.calibration import Calibration
from covey.run.protocols import Arrays

# The adapter also acts on the prompt, where members do not test it. Giving the prompt's features this weight
# in the whitening keeps the update small there.
_CONTEXT_WEIGHT = 0.2
_DAMPING = 0.03  # as a share of the mean variance
# The direction that all tokens have in common keeps at least this share of the noise, since it carries what
# is to be learned on all problems alike.
_COMMON_SHARE = 0.15
_MEMORY = 20  # the moments are averaged over about this many steps


class Moments(NamedTuple):
    """The mean and the second moment of the features of the members' own tokens."""

    mean: Tensor  # [modules, rank]
    second: Tensor  # [modules, rank, rank]

    @classmethod
    def of(cls, episodes: Sequence[Tensor]) -> Self:
        """Weigh each episode equally. Each is [tokens, modules, rank]."""
        features = torch.cat(list(episodes)).float().transpose(0, 1)
        weights = [torch.full((len(x), 1), 1 / len(x) / len(episodes)) for x in episodes]
        weighted = features * torch.cat(weights)
        return cls(weighted.sum(1), features.mT @ weighted)

    def toward(self, new: Self, step: int) -> Self:
        share = max(1 / (step + 2), 1 / _MEMORY)
        return type(self)(*(old.lerp(x, share) for old, x in zip(self, new, strict=True)))


class NoiseShape:
    """How standard normal draws of [modules, rank, directions] become noise on the modules' outputs."""

    def __init__(self, calibration: Calibration, moments: Moments) -> None:
        self.calibration, self.moments = calibration, moments

    @cached_property
    def whitening(self) -> Tensor:
        """[modules, rank, rank]. The whitened features of a typical token have a length of about 1."""
        mean, second = (x.double() for x in self.moments)
        variances, axes = torch.linalg.eigh(second + _CONTEXT_WEIGHT * self.calibration.context)
        variances = variances.clamp(min=0) + _DAMPING * variances.mean(1, keepdim=True) + 1e-30
        whitening = _normalised(axes * variances.rsqrt()[:, None] @ axes.mT, second)
        common = torch.nn.functional.normalize(mean[:, None] @ whitening, dim=2)
        along = whitening @ common.mT
        share = (along.mT @ second @ along).clamp(1e-6, _COMMON_SHARE)
        stretch = (_COMMON_SHARE * (1 - share) / (share * (1 - _COMMON_SHARE))).sqrt()
        return _normalised(whitening + (stretch - 1) * along @ common, second).float()

    def length(self, ups: Sequence[Tensor]) -> float:
        """Return how far a change of the up factors moves a typical token's outputs, over their sizes."""
        moved = sum(
            float(((second @ up) * up).sum()) for second, up in zip(self.moments.second, ups, strict=True)
        )
        return math.sqrt(
            max(moved, 0) / max(sum(float(x.square().sum()) for x in self.calibration.bases), 1e-30)
        )

    def arrays(self) -> Arrays:
        bases, context, crowded = self.calibration
        tensors = {"context": context, "crowded": crowded, **self.moments._asdict()}
        tensors |= {f"basis.{number}": basis for number, basis in enumerate(bases)}
        return {f"noise.{key}": x.contiguous().numpy() for key, x in tensors.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self | None:
        """Undo `arrays`. Return None if the state was saved before the first step."""
        own = {key.removeprefix("noise."): torch.tensor(x) for key, x in arrays.items() if "noise." in key}
        if not own:
            return None
        bases = [own[f"basis.{number}"] for number in range(len(own["context"]))]
        moments = Moments(*(own[key] for key in Moments._fields))
        return cls(Calibration(bases, own["context"], own["crowded"]), moments)


def _normalised(whitening: Tensor, second: Tensor) -> Tensor:
    """Scale each module's matrix so that the whitened features have a mean squared length of 1."""
    total = ((second @ whitening) * whitening).sum((1, 2), keepdim=True)
    return whitening * total.clamp(min=1e-30).rsqrt() * (total > 0)
