"""Scouts: members that each try one of the prompts' words, in a run where many problems defeat every member.

Random noise seldom finds a reply that the model thinks unlikely, so such problems would never give a signal.
A scout's replies begin with a word that it is given. Most scouts then end the reply, and the others go on
under their own noise, since the word may be the first token of several.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covey import seeds
from covey.fitness import is_flat
from covey.llm.engine.protocol import Completion
from covey.llm.model.chat import Chat, as_messages

_MOST = 0.7  # the scouts' share of the population when no problem is solved
_ENDING = 0.7  # the share of the scouts that reply with their word alone
_GOOD = 0.75  # how far up the run's range of rewards a scout must come
_LONGEST_LABEL = 6  # in tokens
_MOST_WORDS = 256
_MEMORY = 10  # in steps


class Unsolved(NamedTuple):
    """Tracks the share of recent problems on which every member earned the lowest reward of the run."""

    lowest: float = np.inf
    highest: float = -np.inf
    share: float = 0.0

    def after(self, rewards: NDArray[np.float64]) -> Self:
        """Count a step's rewards, which are [members, problems] with NaN where an episode failed."""
        lowest = float(np.nanmin(rewards, initial=self.lowest))
        highest = float(np.nanmax(rewards, initial=self.highest))
        share = float((rewards == lowest).all(axis=0).mean())
        memory = _MEMORY if lowest == self.lowest else 1  # a lower reward shows the earlier ones were not bad
        return type(self)(lowest, highest, self.share + (share - self.share) / memory)

    def credit(self, advantages: NDArray[np.float64], reward: float, length: int) -> NDArray[np.float64]:
        """Return what the tokens that a scout was given earn, from their advantages and its whole reply.

        A word that failed needs no lowering, since the model would not have chosen it. Then a word that led
        by luck would only ever rise, so the reply must be as short as a label, and nearly the run's best.
        """
        is_good = reward >= _GOOD * self.highest + (1 - _GOOD) * self.lowest
        return advantages.clip(min=0) if is_good and length <= _LONGEST_LABEL else np.zeros_like(advantages)

    def novelty(self, rewards: NDArray[np.float64]) -> float:
        """Return how strongly to favour rare replies to a problem, from 0 to 1, given its rewards.

        It is 0 unless each is the run's lowest, and the run has seen a higher one. Where few problems are
        unsolved it is small, since pushing a model off its reply to those would unsettle the rest.
        """
        all_bad = (rewards == self.lowest).all() and not is_flat(np.array([self.lowest, self.highest]))
        return self.share if all_bad else 0.0


def words_to_try(turns: Sequence[tuple[Sequence[int], Completion]], chat: Chat) -> list[int]:
    """Return the tokens that scouts begin with, given the prompt and the reply of some first turns.

    With task.choices, those tell the choices apart. Otherwise they are the words that most of the prompts
    have, apart from the chat template's own: the labels of a classification task are among them.
    """
    if allowed := turns[0][1].allowed:
        return list(allowed[min(allowed)])
    template = set(chat.encode(as_messages("?")))
    counts = Counter(token for prompt, _ in turns for token in dict.fromkeys(reversed(prompt)))
    common = (token for token, count in counts.most_common() if 2 * count > len(turns))
    return [x for x in common if x not in template and any(map(str.isalnum, chat.decode([x])))][:_MOST_WORDS]


def scouts(
    unsolved: Unsolved, population: int, words: Sequence[int], end: int | None, seed: int, step: int
) -> dict[int, tuple[int, ...]]:
    """Return the opening of each of this step's scouts, which are the last members. `end` ends a reply."""
    count = min(round(_MOST * unsolved.share**0.5 * population), len(words))
    random = np.random.default_rng(seeds.entropy(seed, seeds.Stream.NOISE, step, 0, 1))
    openings = [
        (word, end) if end is not None and random.random() < _ENDING else (word,)
        for word in random.permutation(words)[:count].tolist()
    ]
    return dict(enumerate(openings, population - count))
