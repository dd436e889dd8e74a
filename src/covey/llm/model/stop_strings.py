"""Ends a reply at the first of task.stop that lies outside the model's thinking."""

import re
from collections.abc import Sequence

from covey.llm.model.chat import Chat

_MARK_TOKENS = 64  # enough for any mark that closes thinking, even at one token for each byte


class StopStrings:
    """The stop strings for replies that begin inside the model's thinking, or for those that do not.

    Attributes:
        pattern: Matches a stop string, as a group, or else a whole stretch of thinking with the whitespace
            after it. So the first match that has a group is where a reply ends.
    """

    def __init__(self, strings: Sequence[str], chat: Chat, begins_thinking: bool) -> None:
        self.strings, self.chat, self.begins_thinking = strings, chat, begins_thinking
        # A token has at least one byte. One more is decoded, because decoding may drop a leading space.
        self.window = max(len(string.encode()) for string in strings) + 1
        opens, closes = chat.marks
        # A stop string such as "</think>" can only be meant to end the thinking, so it counts there too.
        closing = "|".join(re.escape(string) for string in strings if closes.search(string))
        ends = [f"(?={closing})"] * bool(closing) + [rf"(?:{closes.pattern})\s*", r"\Z"]
        thinking = f".*?(?:{'|'.join(ends)})"
        alternatives = [f"({closing})"] * bool(closing) + [rf"\A{thinking}"] * begins_thinking
        alternatives += [f"({'|'.join(map(re.escape, strings))})", f"(?:{opens.pattern}){thinking}"]
        self.pattern = re.compile("(?s)" + "|".join(alternatives))

    def cut(self, text: str) -> str | None:
        """Return the text before the first stop string, or None if it has none."""
        return next((text[: match.start()] for match in self.pattern.finditer(text) if match.lastindex), None)


class StopWatcher:
    """An engine's `Watcher`. It decodes only the last few tokens, until these could end the reply."""

    def __init__(self, stop: StopStrings) -> None:
        self._stop, self._chat, self._thinking = stop, stop.chat, stop.begins_thinking

    def final_text(self, tokens: Sequence[int]) -> str | None:
        stop, marks = self._stop, self._chat.marks
        if self._thinking:
            if not marks.closes.search(self._tail(tokens, _MARK_TOKENS)):
                return None
        else:
            tail = self._tail(tokens, stop.window)
            if not any(string in tail for string in stop.strings):
                return None
        text = self._chat.decode(tokens)
        self._thinking = marks.left_open(text) or (stop.begins_thinking and not marks.closes.search(text))
        return stop.cut(text)

    def _tail(self, tokens: Sequence[int], count: int) -> str:
        # A tail that begins inside a character can garble the bytes after it, so up to three more are taken.
        for length in range(count, count + 4):
            if not (tail := self._chat.decode(tokens[-length:])).startswith("\ufffd"):
                break
        return tail
