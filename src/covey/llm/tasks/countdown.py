"""The numbers round of Countdown: reach a target by arithmetic, using each number once."""

import re
from collections import deque
from fractions import Fraction
from operator import add, mul, sub, truediv
from random import Random
from typing import Self, TypedDict

from pydantic import Field, model_validator

from covey.llm.graders.spelling import without_markup
from covey.llm.tasks.answers import answer_in, tagged
from covey.llm.tasks.countdown_solver import solve
from covey.llm.tasks.generated import Generated
from covey.llm.tasks.protocol import MaxTokens, Play
from covey.recipe.settings import Real, Whole

_SIGNS = str.maketrans("xX\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DIVISION SIGN}", "****/")
_LATEX = {r"\times": "*", r"\cdot": "*", r"\div": "/", r"\left": "", r"\right": ""}
_FRACTION = re.compile(r"\\[dt]?frac ?\{([^{}]*)\} ?\{([^{}]*)\}")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_OPERATORS = {"+": (1, add), "-": (1, sub), "*": (2, mul), "/": (2, truediv)}  # with their precedence
_LONGEST = 150  # characters; enough for any answer, and bounds both the nesting and the numbers


class Puzzle(TypedDict):
    numbers: list[int]
    target: int


class Countdown(Generated):
    """Combine some numbers with + - * / to reach a target, using each once."""

    max_tokens: MaxTokens = 512
    numbers: Whole = Field(4, ge=2, le=6)
    """How many numbers there are to combine."""
    max_number: Whole = Field(25, ge=5, le=1000)
    """The largest of those numbers."""
    max_target: Whole = Field(100, ge=5, le=1_000_000)
    """The largest target."""
    partial_credit: Real = Field(0.0, ge=0, lt=1)
    """The reward for an expression that uses each number once but misses the target."""
    tags: bool = True
    """Ask for the answer in tags. false grades the whole reply, which suits a very small model."""

    @model_validator(mode="after")
    def _target_is_in_reach(self) -> Self:
        self._check_order("max_number", "max_target")
        return self

    def problem(self, random: Random) -> Puzzle:
        # The numbers are sorted so that one puzzle cannot be in both splits in different orders.
        numbers = sorted(random.randint(1, self.max_number) for _ in range(self.numbers))
        values = numbers.copy()
        while len(values) > 1:  # the target is made by solving, so there is always a solution
            random.shuffle(values)
            small, large = sorted((values.pop(), values.pop()))
            results = [large + small, large - small, large * small, 0 if large % small else large // small]
            # There is always a choice: the difference is in range, or else the values are equal and the
            # quotient is.
            values.append(random.choice([value for value in results if 1 <= value <= self.max_target]))
        return {"numbers": numbers, "target": values[0]}

    def play(self, problem: Puzzle) -> Play:
        numbers, target = problem["numbers"], problem["target"]
        how = "Put the expression in <answer></answer> tags." if self.tags else "Reply with only that."
        reply = yield (
            f"Write an expression that equals {target}, using each of the numbers "
            f"{', '.join(map(str, numbers))} once. You may use + - * / and parentheses. {how}"
        )
        value, used = calculate(answer_in(reply, "answer" if self.tags else None)) or (None, [])
        valid = sorted(used) == sorted(numbers)
        exact = valid and value == target
        reply.note(exact=exact, format=value is not None, valid=valid)
        return {"correct": float(exact), "partial": self.partial_credit if valid and not exact else 0.0}

    def demonstrate(self, problem: Puzzle) -> list[str]:
        expression = solve(problem["numbers"], problem["target"], self.max_target)
        return [tagged(expression, "answer" if self.tags else None)]


def calculate(text: str) -> tuple[Fraction, list[int]] | None:
    """Return an expression's exact value and its numbers, or None if it cannot be evaluated."""
    text = " ".join(text.split())
    if len(text) > _LONGEST:
        return None
    while _FRACTION.search(text):
        text = _FRACTION.sub(r"((\1)/(\2))", text)
    text = without_markup(text)
    for command, sign in _LATEX.items():
        text = text.replace(command, sign)
    # Models like to state the result, on either side.
    text = re.sub(r"= ?-?[0-9]+$|^[0-9]+ ?=(?=.*[-+*/])", "", text.translate(_SIGNS))
    tokens = deque(re.findall(r"[0-9]+|\S", text))
    try:
        value = _expression(tokens, above=0)
    except (ValueError, IndexError, ZeroDivisionError):
        return None
    return None if tokens else (value, [int(number) for number in re.findall("[0-9]+", text)])


def _expression(tokens: deque[str], above: int) -> Fraction:
    """Consume an operand, and then each operation whose precedence is above the given one."""
    token = tokens.popleft()
    if token == "-":
        value = -_expression(tokens, above=2)
    elif token in _BRACKETS:
        value = _expression(tokens, above=0)
        if tokens.popleft() != _BRACKETS[token]:
            raise ValueError("unclosed parenthesis")
    elif token.isascii():  # int() would also read the digits of other scripts
        value = Fraction(int(token))
    else:
        raise ValueError("not a number")
    while tokens and tokens[0] in _OPERATORS and _OPERATORS[tokens[0]][0] > above:
        precedence, operation = _OPERATORS[tokens.popleft()]
        value = operation(value, _expression(tokens, precedence))
    return value
