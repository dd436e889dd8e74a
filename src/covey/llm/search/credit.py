"""Divides each episode's advantage among the tokens that it chose, by comparing the members' replies.

The replies to one problem form a tree. Where members with the same reply so far choose different tokens, a
token earns the mean reward of those that chose it, less the mean of them all. Where they all choose alike,
the noise made no difference, and earns nothing. Once a reply is alone, its remaining tokens share the
advantage that it had at its last branch, each in proportion to the model's doubt about it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey.fitness import failures_last, is_flat
from covey.llm.engine.protocol import Completion

_KEPT = 64  # the most tokens of an episode whose features are kept
_NOVELTY = 3.0  # the advantage that a reply loses if every member gives it


class Decisions(NamedTuple):
    """The tokens that a member chose in an episode, over all of its turns."""

    tokens: list[int]
    doubts: NDArray[np.float64]  # for each token, 1 less its probability
    kept: NDArray[np.int64]  # the positions of the first token and of the most doubtful ones, in order
    features: Tensor  # [kept, modules, rank]
    pairs: Tensor  # [kept, 2]: each token, and the likeliest one that was not chosen
    overruled: Tensor  # [kept]: whether a token was given to the member in place of its own

    @classmethod
    def of(cls, turns: Sequence[Completion]) -> Self | None:
        """Return None if the member chose no token."""
        if not (turns := [turn for turn in turns if turn.features]):
            return None
        tokens = [turn.tokens[at] for turn in turns for at in turn.allowed or range(len(turn.tokens))]
        doubts = np.nan_to_num(-np.expm1([x for turn in turns for x in turn.log_probs]))
        kept = np.append(0, 1 + np.sort(np.argsort(-doubts[1:], kind="stable")[: _KEPT - 1]))
        features = [x for turn in turns for x in turn.features]
        stacked = torch.stack([features[at] for at in kept]).nan_to_num(0, 0, 0)
        pairs = torch.tensor([tokens, [x for turn in turns for x in turn.rivals]]).T
        overruled = torch.from_numpy(np.isin(kept, turns[0].overruled))
        return cls(tokens, doubts, kept, stacked, pairs[kept], overruled)


def episode_advantages(
    group: Sequence[Decisions | None], rewards: NDArray[np.float64], novelty: float
) -> NDArray[np.float64]:
    """Return each member's advantage on one problem. A failed episode's reward is NaN.

    With any `novelty`, the rarer replies count as better instead, which moves the model to try others.
    """
    if novelty:
        replies = [tuple(one.tokens if one else ()) for one in group]
        counts = Counter(replies)
        rarity = -novelty * _NOVELTY / len(group) * np.array([counts[reply] for reply in replies])
        return np.asarray(rarity - rarity.mean())
    if is_flat(rewards):
        return np.zeros(len(group))
    rewards = failures_last(rewards)
    rewards = rewards - rewards.mean()
    # Unlike the standard deviation, this scale lets one success among many failures make a full step.
    return np.asarray(rewards / abs(rewards).mean())


def token_advantages(
    group: Sequence[Decisions | None], advantages: NDArray[np.float64]
) -> list[NDArray[np.float64]]:
    """Return the advantage of each kept token of one problem's episodes, given those of the episodes."""
    found = [np.zeros(len(one.tokens) if one else 0) for one in group]
    played = {member: one for member, one in enumerate(group) if one}
    # A node is a position, and the members whose replies are the same before it.
    nodes = [(0, [*played])] if advantages.any() else []
    while nodes:
        position, members = nodes.pop()
        branches = defaultdict(list)
        for member in members:
            branches[tuple(played[member].tokens[position : position + 1])].append(member)
        branches.pop((), None)  # these replies have ended
        for branch in branches.values():
            lead = advantages[branch].mean() - advantages[members].mean()
            for member in branch:
                found[member][position] = lead
            if len(branch) > 1:
                nodes.append((position + 1, branch))
            else:
                found[branch[0]][position + 1 :] = lead * played[branch[0]].doubts[position + 1 :]
    return [own[one.kept] if one else own for own, one in zip(found, group, strict=True)]
