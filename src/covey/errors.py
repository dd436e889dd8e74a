"""The two ways in which Covey fails, and the wording that their messages share."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """A mistake in a command, recipe, task or run folder, found before any training. Exit status 2."""


class RunError(Exception):
    """A run could not go on. Its last checkpoint is whole. Exit status 1."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` most likely misspells."""
    by_folded = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word[:200].casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them."""
    known = list(known)
    match = nearest(word, known)
    return f'Did you mean "{match}"?' if match else f"Choose from: {', '.join(known)}."


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
