"""Finding the answer that a reply marks, and comparing it with the gold one.

Plain numbers are compared here. Anything else goes to math-verify, through `symbolic`.
"""

import re
from collections.abc import Iterable
from fractions import Fraction

from covey.errors import UsageError, printable
from covey.llm.tasks import symbolic

PACKAGES = ("math-verify", "sympy")
DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_LONGEST = 500  # characters in an answer
_CHECKED = 20  # symbolic gold answers parsed at the start, at 10 ms or more each
_PLAIN = re.compile(rf"\$?(-?)(?:\\?\$)?({DIGITS})\$?\.?", re.ASCII)
_NO_UNIT = re.compile(r"illion|thousand|hundred|\b(?:or|not)\b|\d (?:[a-z]|pi)$")
# Markdown headings start the same way: "#### Step 2" and "#### 2. Add them" mark nothing.
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+(?!\**(?:\d+\. +\**)?[A-Za-z]{2})(\S.*)")


def marked(text: str) -> str | None:
    r"""What the last \boxed{} holds, or else what follows the last ####."""
    opened: list[int | None] = []
    box = None
    for token in re.finditer(r"(\\boxed\s*\{)|\\.|[{}]", text):
        if token[1] or token[0] == "{":
            opened.append(token.end() if token[1] else None)
        elif token[0] == "}" and opened and (start := opened.pop()) is not None:
            box = slice(start, token.start())
    found = [text[box]] if box else _HASHES.findall(text)
    return (found[-1].strip() or None) if found else None


def gold(solution: str) -> str:
    """The answer of a worked solution, or the whole of a bare one."""
    return marked(solution) or solution.rpartition("####")[2].strip()


def number(text: str) -> Fraction | None:
    """The value of a plain number, such as -1,250.5 or $18."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,| )(?=\d{3}(?!\d))", ",", text.replace("\u2212", "-").strip())
    match = _PLAIN.fullmatch(text) if len(text) <= _LONGEST else None
    return Fraction(match[1] + match[2].replace(",", "")) if match else None


def equal(expected: str, answer: str | None) -> bool:
    if answer is None or len(answer) > _LONGEST:
        return False
    if answer == expected:
        return True
    ours, theirs = number(expected), number(answer)
    if ours is not None and theirs is None:
        if _NO_UNIT.search(answer):  # math-verify would skip these inside \text{}
            return False
        if len({number(side) for side in answer.split("=")} - {None}) > 1:  # it would read "17=18" as 18
            return False
        theirs = number(re.sub(r"(?: +[A-Za-z]+){0,5}\.?$", "", answer.replace("**", "")))
    if ours is not None and theirs is not None:
        return round(ours, 6) == round(theirs, 6)  # as math-verify rounds
    if theirs is None and re.fullmatch(r"\d+(\s+\d+)+", answer):  # math-verify would add them up
        return False
    return symbolic.equal(expected, answer)


def check(answers: Iterable[tuple[str, str]]) -> None:
    """Refuse gold answers, each given after its label, that cannot be graded."""
    others = [(label, answer) for label, answer in answers if number(answer) is None]
    for index, (label, answer) in enumerate(others):
        if not 0 < len(answer) <= _LONGEST or (index < _CHECKED and not symbolic.equal(answer, answer)):
            raise UsageError(
                f'In {label}, the answer "{printable(answer[:80])}" cannot be read as mathematics. '
                r"Write a number or LaTeX, alone, inside \boxed{} or after ####."
            )
