"""English words of 3 to 6 letters, from SCOWL. README.md in this folder says how they were chosen."""

from functools import cache
from pathlib import Path


@cache
def common_words(shortest: int, longest: int) -> tuple[str, ...]:
    """Return everyday, inoffensive words in alphabetical order."""
    return tuple(word for word in _read("secrets.txt") if shortest <= len(word) <= longest)


@cache
def dictionary() -> frozenset[str]:
    """Return every word that is a valid guess."""
    return frozenset(_read("guesses.txt"))


def _read(file: str) -> list[str]:
    return Path(__file__).with_name(file).read_text(encoding="ascii").split()
