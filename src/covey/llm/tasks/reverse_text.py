"""Reversing text by character, which a model that reads tokens has to learn."""

from random import Random
from typing import Self

from pydantic import Field, model_validator

from covey.llm.tasks.answers import answer_in, similarity, tagged
from covey.llm.tasks.generated import Generated
from covey.llm.tasks.protocol import MaxTokens, Play
from covey.llm.tasks.words import common_words
from covey.recipe.settings import Whole

_TAG = "reversed_text"


class ReverseText(Generated):
    """Write a few words backwards, character by character."""

    max_tokens: MaxTokens = 128
    min_words: Whole = Field(1, ge=1, le=30)
    """The fewest words in a text."""
    max_words: Whole = Field(5, ge=1, le=30)
    """The most words in a text."""
    max_letters: Whole = Field(6, ge=3, le=6)
    """The most letters in a word."""
    tags: bool = True
    """Ask for the answer in tags. false grades the whole reply, which suits a very small model."""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        self._check_order("min_words", "max_words")
        return self

    def problem(self, random: Random) -> str:
        words = common_words(3, self.max_letters)
        while True:
            text = " ".join(random.sample(words, random.randint(self.min_words, self.max_words)))
            if text != text[::-1]:  # copying would solve a palindrome
                return text

    def play(self, problem: str) -> Play:
        how = f"Put the result in <{_TAG}></{_TAG}> tags." if self.tags else "Reply with only the result."
        reply = yield f"Write this text backwards, character by character. {how}\n\n{problem}"
        answer, gold = answer_in(reply, _TAG if self.tags else None), problem[::-1]
        reply.note(exact=answer == gold, format=bool(answer))
        return {"similarity": similarity(answer, gold)}

    def demonstrate(self, problem: str) -> list[str]:
        return [tagged(problem[::-1], _TAG if self.tags else None)]
