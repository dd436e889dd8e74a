"""Wordle: find a secret word from what each guess reveals about its letters."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from random import Random
from statistics import fmean
from typing import Self

from pydantic import Field, model_validator

from covey.llm.tasks.answers import answer_in, tagged
from covey.llm.tasks.generated import Generated
from covey.llm.tasks.protocol import MaxTokens, Play
from covey.llm.tasks.words import common_words, dictionary
from covey.recipe.settings import Whole

_INVALID = {
    "invalid_no_guess": "Give exactly one guess, as <guess>[word]</guess>.",
    "invalid_length": "The word must have {letters} letters.",
    "invalid_repeat": "You have tried that word.",
    "invalid_word": "That is not in the dictionary.",
}
_GAMES = 20  # the most games that the solver plays in search of one that it wins


def feedback(guess: str, secret: str) -> str:
    """Return G, Y or X for each letter. Greens claim their letters first, and yellows share the rest."""
    left = Counter(wanted for letter, wanted in zip(guess, secret, strict=True) if letter != wanted)
    marks = ""
    for letter, wanted in zip(guess, secret, strict=True):
        if letter == wanted:
            marks += "G"
        elif left[letter]:
            left[letter] -= 1
            marks += "Y"
        else:
            marks += "X"
    return marks


def solve(words: Sequence[str], mark: Callable[[str], str], guesses: int, random: Random) -> list[str]:
    """Play a game, always guessing a word that fits all the marks so far. `mark` gives a guess's marks."""
    tried: list[str] = []
    while True:
        tried.append(guess := random.choice(words))
        if len(tried) == guesses or set(marks := mark(guess)) == {"G"}:
            return tried
        words = [word for word in words if feedback(guess, word) == marks]


class Wordle(Generated):
    """Find a secret word in a few guesses, told after each which letters are right."""

    max_tokens: MaxTokens = 1024
    letters: Whole = Field(5, ge=3, le=6)
    """The length of the secret word."""
    guesses: Whole = Field(6, ge=1, le=20)
    """The number of guesses in a game. An invalid move does not use one, but two in a row end the game."""
    hint: Whole = Field(0, ge=0, le=5)
    """How many of the secret's first letters are given away."""

    @model_validator(mode="after")
    def _keeps_a_secret(self) -> Self:
        if self.hint >= self.letters:
            raise ValueError(
                f"task.hint = {self.hint} gives away all of a word of task.letters = {self.letters}. "
                f"Use a hint of {self.letters - 1} or less."
            )
        return self

    def problem(self, random: Random) -> str:
        # A problem is only the secret. With anything else in it, one word could be in both splits.
        return random.choice(common_words(self.letters, self.letters))

    def play(self, problem: str) -> Play:
        prompt, marks, warned = self._rules(problem), "", False
        tried: list[str] = []
        formats: list[bool] = []
        while len(tried) < self.guesses and problem not in tried:
            reply = yield prompt
            guess = _guess_in(reply)
            fault = self._fault(guess, tried)
            if not fault:
                tried.append(guess)
                marks = feedback(guess, problem)
            formats.append(bool(guess))
            reply.note(
                exact=guess == problem,
                format=bool(guess),
                valid=not fault,
                progress=marks.count("G") + marks.count("Y") / 2,  # of the latest valid guess
                **{kind: kind == fault for kind in _INVALID},
            )
            if fault and warned:
                break
            warned = bool(fault)
            if fault:
                prompt = f"{_INVALID[fault].format(letters=self.letters)} Another invalid move ends the game."
            else:
                # The letters are spaced out so that each is a token of its own.
                prompt = f"{' '.join(guess.upper())}\n{' '.join(marks)}\n"
                prompt += f"Guesses left: {self.guesses - len(tried)}"
        won = problem in tried
        return {
            "win": float(won),
            "speed": 1 / len(tried) if won else 0.0,
            "letters": 0.0 if won else 0.2 * marks.count("G") + 0.1 * marks.count("Y"),
            "format": 0.2 * fmean(formats),
        }

    def demonstrate(self, problem: str) -> list[str]:
        """Return a game that the solver won, or its last one if task.guesses are too few for a win."""
        # The solver chooses among all the common words, so it favours neither split's secrets.
        hint, random = problem[: self.hint], Random(f"demonstration {problem}")
        words = [word for word in common_words(self.letters, self.letters) if word.startswith(hint)]
        for _ in range(_GAMES):
            if problem in (
                game := solve(words, lambda guess: feedback(guess, problem), self.guesses, random)
            ):
                break
        return [tagged(f"[{guess}]", "guess") for guess in game]

    def _rules(self, secret: str) -> str:
        hint = f' It starts with "{secret[: self.hint]}".' if self.hint else ""
        return (
            f"Find my secret English word of {self.letters} letters.{hint} I mark each letter of a guess: "
            "G is in the right place, Y belongs elsewhere, X is not needed. "
            f"Give one guess a turn, as <guess>[word]</guess>.\nGuesses left: {self.guesses}"
        )

    def _fault(self, guess: str, tried: list[str]) -> str | None:
        if not guess:
            return "invalid_no_guess"
        if len(guess) != self.letters:
            return "invalid_length"
        if guess in tried:
            return "invalid_repeat"
        return None if guess in dictionary() else "invalid_word"


def _guess_in(reply: str) -> str:
    word = answer_in(reply, "guess").lower().strip("[]*`'\". \n")
    if re.fullmatch("[a-z](?: [a-z])+", word):  # spaced out, as the feedback shows a guess
        word = word.replace(" ", "")
    return word if re.fullmatch("[a-z]+", word) else ""
