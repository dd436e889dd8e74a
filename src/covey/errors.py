"""The two ways in which Covey fails, and the wording that their messages share."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """A mistake in a command, recipe, task or run folder, found before any training. The exit status is 2.

    The message says what is wrong and how to fix it.

    >>> import covey
    >>> try:
    ...     covey.train({"task.name": "gym:CartPole-v1", "method.sigam": 0.1})
    ... except covey.UsageError as error:
    ...     print(error)
    method.sigam is not a setting of ars. Did you mean method.sigma?
    """


class RunError(Exception):
    """A run could not continue. Its last checkpoint is intact, and the exit status is 1.

    The message gives the cause and the step that `covey.resume` continues from.

    >>> import covey
    >>> def train_or_skip(recipe):
    ...     try:
    ...         return covey.train(recipe)
    ...     except covey.RunError as error:
    ...         print(f"Skipped: {error}")
    """


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` most likely misspells, or None."""
    by_folded = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word[:200].casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or else lists them all."""
    known = list(known)
    match = nearest(word, known)
    return f'Did you mean "{match}"?' if match else f"Choose from: {', '.join(known)}."


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that it cannot control a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
