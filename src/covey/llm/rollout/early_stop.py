"""Ends a training reply as soon as it is sure to earn nothing, which saves the rest of its tokens."""

from collections.abc import Callable, Sequence

from covey.llm.model.chat import Chat

_WATCHED = 32  # tokens; each check decodes the whole reply, so a long one is left to run


class EarlyStop:
    """An engine's `Watcher`. `hopeless` judges the beginning of a reply."""

    def __init__(self, hopeless: Callable[[str], bool], chat: Chat) -> None:
        self._hopeless, self._chat = hopeless, chat

    def final_text(self, tokens: Sequence[int]) -> str | None:
        if len(tokens) > _WATCHED:
            return None
        text = self._chat.decode(tokens)
        return text if self._hopeless(text) and not self._chat.marks.may_begin(text) else None
