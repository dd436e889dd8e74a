import time
from fractions import Fraction
from itertools import combinations
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.llm.tasks.countdown import Countdown, calculate
from dialogue import played

PUZZLE = {"numbers": [3, 3, 8, 8], "target": 24}
GOLD = "8 / (3 - 8 / 3)"  # 23.99999999999999 in floating point


def task(**settings):
    return Countdown(name="countdown", **settings)


def tagged(text):
    return f"<answer>{text}</answer>"


def solutions(terms, target):
    """Brute force, over pairs of a whole number and the expression that makes it."""
    if len(terms) == 1 and terms[0][0] == target:
        yield terms[0][1]
    for pair in combinations(range(len(terms)), 2):
        (b, right), (a, left) = sorted(terms[i] for i in pair)
        rest = [term for i, term in enumerate(terms) if i not in pair]
        results = {"+": a + b, "-": a - b, "*": a * b} | ({"/": a // b} if b and a % b == 0 else {})
        for sign, value in results.items():
            yield from solutions([*rest, (value, f"({left} {sign} {right})")], target)


@given(st.integers(), st.integers(2, 4), st.integers(5, 100), st.booleans())
def test_every_puzzle_has_a_solution_that_earns_full_reward(seed, count, largest, tags):
    countdown = task(numbers=count, max_number=largest, max_target=largest, tags=tags, partial_credit=0.1)
    puzzle = countdown.problem(Random(seed))
    numbers, target = puzzle["numbers"], puzzle["target"]
    assert len(numbers) == count and numbers == sorted(numbers)
    assert all(1 <= number <= largest for number in [*numbers, target])
    gold = next(solutions([(number, str(number)) for number in numbers], target))
    game = played(countdown.play(puzzle), f"So: {tagged(gold)}" if tags else gold)
    assert game.reward == 1
    assert game.replies[0].figures == {"exact": 1, "format": 1, "valid": 1}


@pytest.mark.parametrize(
    "answer",
    [
        GOLD,
        f"{GOLD} = 24.",
        "8\N{DIVISION SIGN}(3\N{MINUS SIGN}8\N{DIVISION SIGN}3)",
        "\n-8/(8/3-3)\n",
        f"24 = {GOLD}",
        f"**{GOLD}**",
        "8 / [3 - (8 / 3)]",
        r"$\frac{8}{3 - \frac{8}{3}}$",
        r"\boxed{8 \div \left(3 - 8 \div 3\right)}",
    ],
)
def test_arithmetic_is_exact_in_any_notation(answer):
    assert played(task().play(PUZZLE), tagged(answer)).reward == 1


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2 + 3 * 4", 14),
        ("9 - 3 - 2", 4),
        ("8 / 4 / 2", 1),
        ("1 / 3 * 2", Fraction(2, 3)),
        ("-2 + 5 * -1", -7),
        ("(2 + 3) \N{MULTIPLICATION SIGN} 4 x 2", 40),
    ],
)
def test_precedence_and_order(text, value):
    assert calculate(text)[0] == value


@given(st.text("12 +-*/()=.x\N{ARABIC-INDIC DIGIT THREE}", max_size=12) | st.text())
def test_no_text_raises(text):
    assert played(task(tags=False).play(PUZZLE), text).reward == 0


@pytest.mark.parametrize("answer", ["24", "3 * 8", "3 * 8 * 3 / 3", "3 * 8 + 3 - 3 + 8 - 8"])
def test_each_number_is_used_once(answer):
    game = played(task(partial_credit=0.1).play(PUZZLE), tagged(answer))
    assert game.reward == 0
    assert game.replies[0].figures == {"exact": 0, "format": 1, "valid": 0}


def test_a_miss_earns_only_what_is_set_aside_for_it():
    miss = tagged("3 + 3 + 8 + 8 = 24")
    assert played(task().play(PUZZLE), miss).reward == 0
    assert played(task(partial_credit=0.1).play(PUZZLE), miss).parts == {"correct": 0, "partial": 0.1}


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize(
    "answer",
    [
        pytest.param(" ".join(map(str, range(1, 101))), id="1 to 100"),
        pytest.param("9" * 1_000_000, id="huge"),
        pytest.param("(" * 100_000 + GOLD + ")" * 100_000, id="deep"),
        pytest.param("(" * 150, id="unclosed"),
        f"{GOLD}\n3 + 3 + 8 + 8",
        f"3 + 3 + 8 + 8 = {GOLD}",
        f"1</answer><answer>{GOLD}",
        f"{GOLD} * \N{ARABIC-INDIC DIGIT ONE}",
        "8 ** 8 ** 3 ** 3",
        "8 ^ 3",
        "8 // 3",
        "8 / (3 - 3) + 8",
        "3.3 + 8.8",
        "(3 + 8]",
        "abs(24)",
        "",
    ],
)
def test_anything_but_one_expression_earns_nothing_quickly(tags, answer):
    start = time.process_time()
    game = played(task(tags=tags, partial_credit=0.1).play(PUZZLE), tagged(answer) if tags else answer)
    assert time.process_time() - start < 1
    assert game.reward == 0
    assert game.replies[0].figures == {"exact": 0, "format": 0, "valid": 0}


def test_numbers_beyond_the_target_are_refused():
    with pytest.raises(ValueError, match=r"task\.max_number = 200 .* task\.max_target = 100"):
        task(max_number=200)
