from random import Random

import pytest

from covey.llm.tasks.concision import Concision
from covey.llm.tasks.protocol import Reply
from dialogue import played

TASK = Concision(name="concision")
SUM = {"kind": "sums", "question": "What is 9 + 3?", "answer": "12"}
CAPITAL = {"kind": "capitals", "question": "What is the capital of Peru?", "answer": "Lima"}


def test_the_gold_answer_is_right_and_the_question_is_not():
    for seed in range(500):
        problem = TASK.problem(Random(seed))
        assert played(TASK.play(problem), problem["answer"]).parts["correct"] == 1
        assert played(TASK.play(problem), problem["question"]).reward == 0


@pytest.mark.parametrize(
    ("problem", "reply", "right"),
    [
        (SUM, "9 + 3 = 12.", 1),
        (SUM, "Let us add 9 and 3. That is 12. Then 13 comes next.", 1),
        (SUM, "<think>11? 13?</think>12.0", 1),
        ({"kind": "differences", "question": "What is 7 - 3?", "answer": "4"}, "7-3=4", 1),
        (SUM, "It is not 12", 0),
        (SUM, "The answer is 3. Or 12.", 0),
        (SUM, "", 0),
        (SUM, "112", 0),
        (SUM, "12.5", 0),
        (SUM, "-12", 0),
        (SUM, "12 or 13", 0),
        (SUM, "It is 11. No, 12.", 0),
        *(
            (SUM, glue.join(map(str, range(first, 101))), 0)
            for glue in (" ", "\n", ". ")
            for first in (1, 12)
        ),
        (CAPITAL, "The capital of Peru is LIMA.", 1),
        (CAPITAL, "Lima, Quito or Paris", 0),
        (CAPITAL, "Peru is in South America. Its capital is Lima, on the coast.", 1),
        (CAPITAL, "Cusco or Lima", 0),
        (CAPITAL, "Lima, Cusco, Arequipa", 0),
        (CAPITAL, "The capital of Peru is Cusco. Lima is larger.", 0),
        (CAPITAL, "The climate is mild.", 0),
    ],
)
def test_only_one_clear_answer_is_right(problem, reply, right):
    assert played(TASK.play(problem), reply).replies[0].figures["exact"] == right


def test_a_right_answer_pays_for_its_tokens():
    assert played(TASK.play(SUM), Reply("12", range(8))).reward == pytest.approx(1 - 0.8 * 8 / 48)


def test_the_published_reward_counts_characters_alone():
    task = Concision(name="concision", length_only=True)
    assert [played(task.play(CAPITAL), reply).reward for reply in ("Lima", "Oslo", "", "It is Lima")] == [
        0,
        0,
        -4,
        -6,
    ]
