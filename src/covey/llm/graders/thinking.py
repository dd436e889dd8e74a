"""Separates a reply's thinking from its answer, however the model marks the thinking."""

import re
from typing import NamedTuple

_WORD = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
# Only capitals count in square brackets, because "[think]" is how a guess is written in a word game.
_OPENS = (
    rf"(?i:<{_WORD}>|<\|(?:begin|start)_(?:of_)?{_WORD}\|>)|\[THINK(?:ING)?\]|◁think▷"
    r"|<\|channel>thought|<\|channel\|>analysis"
)
_CLOSES = (
    rf"(?i:</{_WORD}>|<\|end_(?:of_)?{_WORD}\|>)|\[/THINK(?:ING)?\]|◁/think▷"
    r"|<channel\|>|<\|channel\|>final<\|message\|>"
)


class Marks(NamedTuple):
    """The usual marks around thinking, and any others that one model's chat template uses."""

    opens: re.Pattern[str] = re.compile(_OPENS)
    closes: re.Pattern[str] = re.compile(_CLOSES)  # what follows one of these is the answer

    @classmethod
    def including(cls, opens: list[str], closes: list[str]) -> "Marks":
        def pattern(own: list[str], usual: str) -> re.Pattern[str]:
            return re.compile("|".join([*(re.escape(mark) for mark in own if mark), usual]))

        return cls(pattern(opens, _OPENS), pattern(closes, _CLOSES))

    def may_begin(self, text: str) -> bool:
        """Whether the text could be the beginning of a mark. Most marks begin with a bracket."""
        has_plain_words = any(marks.pattern[0].isalnum() for marks in self)
        return has_plain_words or text.lstrip().startswith(("<", "[", "◁"))

    def left_open(self, text: str) -> bool:
        """Whether the text ends in the middle of thinking."""
        return bool(self.opens.search(self.closes.split(text)[-1]))

    def answer(self, reply: str, began_thinking: bool = False) -> str:
        """Return what follows the thinking, which the prompt may have opened, or "" if it never ends."""
        *thoughts, rest = self.closes.split(reply)
        return "" if self.opens.search(rest) or (began_thinking and not thoughts) else rest
