"""Constrained decoding for task.choices: a trie of the choices' tokens, and logits restricted to it."""

import math
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Self

import numpy as np
import torch
from torch import Tensor

from covey.errors import UsageError
from covey.llm.model.chat import Chat, ReplyStart

Tokens = tuple[int, ...]


class ChoiceTrie:
    """The token sequences that a reply may be. Only the points where they branch need the model.

    Attributes:
        replies: Each sequence, with the choice that it spells. No sequence is a prefix of another.
        opening: The tokens that every sequence begins with.
        longest: The length of the longest sequence.
    """

    def __init__(self, replies: Mapping[Tokens, str]) -> None:
        self.replies, self.longest = dict(replies), max(map(len, replies))
        self._branches: dict[Tokens, dict[int, Tokens]] = {}
        pending = [sorted(replies)]
        self.opening = _common_prefix(pending[0])
        while pending:
            sequences = pending.pop()
            prefix = _common_prefix(sequences)
            groups = {token: list(group) for token, group in groupby(sequences, itemgetter(len(prefix)))}
            self._branches[prefix] = {token: _common_prefix(group) for token, group in groups.items()}
            pending += (group for group in groups.values() if len(group) > 1)
        self._allowed = {prefix: tuple(branch) for prefix, branch in self._branches.items()}

    @classmethod
    def of(
        cls,
        choices: Sequence[str],
        chat: Chat,
        starts: Sequence[ReplyStart],
        stop_tokens: Sequence[int],
        stop_strings: Sequence[str],
    ) -> Self:
        """Spell each choice after each of `starts`, and end it with the first of `stop_tokens`.

        Where a choice is the beginning of a longer one, the model decides whether to go on. It may then end
        the reply with any of the stop tokens or stop strings, so that its usual way of ending counts.
        """
        spelled = [
            (tokens, choice, start)
            for start in starts
            for tokens, choice in zip(chat.encode_replies(choices, start), choices, strict=True)
        ]
        for tokens, choice, _ in spelled:
            _check_spelling(choice, tokens, chat, stop_tokens)
        # Of "\n" and "\n\n", only the first could ever end a reply.
        shortest = [x for x in stop_strings if not any(x != y and x.startswith(y) for y in stop_strings)]
        ordered = sorted({tokens for tokens, _, _ in spelled})
        prefixes = {tokens for tokens, following in pairwise(ordered) if following[: len(tokens)] == tokens}
        replies = []
        for tokens, choice, start in spelled:
            ended = [(*tokens, stop) for stop in stop_tokens]
            if tokens in prefixes:
                ended += chat.encode_replies([choice + stop for stop in shortest], start)
            else:
                del ended[1:]
            replies += [(sequence, choice) for sequence in ended or [tokens]]
        _check_distinct(sorted(set(replies)))
        return cls(dict(replies))

    def allowed(self, reply: Sequence[int]) -> Tokens:
        """Return the two or more tokens that may come next in an unfinished reply, in ascending order."""
        return self._allowed[tuple(reply)]

    def continuation(self, reply: Sequence[int], token: int) -> Tokens:
        """Return `token` and the tokens that must follow it, up to the next branch or the reply's end."""
        return self._branches[tuple(reply)][token][len(reply) :]


def restricted(logits: Tensor, rows: Tensor, allowed: Sequence[Tokens]) -> Tensor:
    """Return, for each of `rows`, the logits of its allowed tokens in their order, padded with -inf."""
    distinct: dict[Tokens, int] = {}
    numbers = [distinct.setdefault(tokens, len(distinct)) for tokens in allowed]
    table = np.full((len(distinct), max(map(len, distinct))), -1)
    for number, tokens in enumerate(distinct):
        table[number, : len(tokens)] = tokens
    columns = torch.as_tensor(table[numbers], device=logits.device)
    return logits[rows[:, None], columns.clamp(min=0)].masked_fill(columns < 0, -math.inf)


def restricted_log_probs(
    logits: Tensor, rows: Tensor, tokens: Sequence[int], allowed: Sequence[Tokens]
) -> Tensor:
    """Return each token's log-probability in its row of `logits`, renormalised over the allowed tokens."""
    columns = rows.new_tensor([among.index(token) for token, among in zip(tokens, allowed, strict=True)])
    log_probs = restricted(logits, rows, allowed).log_softmax(-1, dtype=torch.float32)
    return log_probs.gather(1, columns[:, None])[:, 0]


def _common_prefix(ordered: Sequence[Tokens]) -> Tokens:
    """Return the prefix that sorted sequences share, which is the one that the first and the last share."""
    first, last = ordered[0], ordered[-1]
    return first[: next((at for at, token in enumerate(first) if token != last[at]), len(first))]


def _check_spelling(choice: str, tokens: Tokens, chat: Chat, stop_tokens: Collection[int]) -> None:
    def plain(text: str) -> str:  # tokenizers may normalise Unicode, and add or drop spaces
        return "".join(unicodedata.normalize("NFKC", text).split())

    if not plain(written := chat.decode(tokens)).endswith(plain(choice)):
        raise UsageError(
            f"The model's tokenizer cannot write {choice!r:.200} of task.choices: it comes out as "
            f"{written!r:.200}. Spell that choice differently."
        )
    if stops := [token for token in tokens if token in stop_tokens]:
        raise UsageError(
            f"{choice!r:.200} of task.choices contains {chat.decode(stops[:1])!r}, which ends this model's "
            "replies. Spell that choice without it."
        )


def _check_distinct(ordered: Sequence[tuple[Tokens, str]]) -> None:
    for (tokens, choice), (following, other) in pairwise(ordered):
        if following == tokens:
            raise UsageError(
                f"{choice!r:.200} and {other!r:.200} of task.choices are the same tokens to this model. "
                "Keep one of them."
            )
        if following[: len(tokens)] == tokens:
            raise UsageError(
                f"{choice!r:.200} of task.choices is the beginning of {other!r:.200}, and the model has no "
                'stop token with which to end the shorter one. Rename it, or set task.stop, as to "\\n".'
            )
