"""Limits on the size and nesting of a recipe, whether it is a file, an override or a dict."""

import re
from collections.abc import Mapping
from typing import Any

from covey.errors import UsageError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_TABLES = 50_000
MAX_ROWS = 5_000_000  # of data, in a file or from Python
MAX_DIGITS = 300  # more would overflow a float
_TOO_MANY_DIGITS = 10**MAX_DIGITS

# The closing quotes are optional, so that text with an open string is still scanned only once.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|'
    r"'''.*?(?:'{3,5}|\Z)|"
    r'"(?:[^"\\\n]|\\.)*+"?|'
    r"'[^'\n]*+'?|#.*?$",
    re.DOTALL | re.MULTILINE,
)
_DOTTED = re.compile(r"(?:\.[ \t]*+[\w-]++[ \t]*+)++(=|\](?=\]?[ \t\r]*$))?", re.MULTILINE)


def too_deep(what: str) -> UsageError:
    return UsageError(
        f"{what} is nested too deeply: the limit is {MAX_DEPTH} levels of tables, lists and dotted keys. "
        "Keep such data in a file that your own code reads."
    )


def too_large(what: str, limit: str = f"{MAX_CHARACTERS:,} characters") -> UsageError:
    return UsageError(
        f"The content of {what} is over {limit}, too large for a recipe. "
        "Keep large data in a file that your own code reads."
    )


def check_text(text: str, what: str) -> None:
    """Check TOML before it is parsed, because tomllib takes time quadratic in a dotted key's length."""
    if len(text) > MAX_CHARACTERS:
        raise too_large(what)
    tables = 0
    for dotted in _DOTTED.finditer(_STRING_OR_COMMENT.sub("_", text)):
        if (dots := dotted[0].count(".")) >= MAX_DEPTH:
            raise too_deep(f"A key in {what}")
        tables += dots if dotted[1] else 0  # a match without = or ] is a decimal number
    if tables > MAX_TABLES:
        raise too_large(what, f"{MAX_TABLES:,} tables")


def check_values(tables: Mapping[str, Any], what: str) -> None:
    """Refuse values that exceed the limits. This ends even for a dict that contains itself."""
    waiting: list[tuple[Any, int]] = [(tables, 0)]
    size = 0  # each value takes at least one character to write
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, int) and abs(value) >= _TOO_MANY_DIGITS:
            raise UsageError(f"A number in {what} has over {MAX_DIGITS:,} digits. Use a smaller one.")
        if isinstance(value, str | Mapping | list | tuple) and (size := size + len(value)) > MAX_CHARACTERS:
            raise too_large(what)
        if isinstance(value, Mapping | list | tuple):
            if depth >= MAX_DEPTH:
                raise too_deep(f"A value in {what}")
            inside = [*value, *value.values()] if isinstance(value, Mapping) else value
            waiting += ((one, depth + 1) for one in inside)
