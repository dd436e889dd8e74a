from random import Random

import pytest

from covey.llm.tasks.concision import Concision
from covey.llm.tasks.protocol import Reply
from dialogue import played

TASK = Concision(name="concision")
SUM = {"kind": "sums", "question": "What is 9 + 3?", "answer": "12"}
CAPITAL = {"kind": "capitals", "question": "What is the capital of Peru?", "answer": "Lima"}

OPPOSITE = {"kind": "opposites", "question": "What is the opposite of big?", "answer": "small"}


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
        (CAPITAL, "Paris. Rome. Oslo. Lima.", 0),
        (CAPITAL, "Lima. Paris. Rome. Oslo.", 0),
        (CAPITAL, "Cusco\nLima", 0),
        (CAPITAL, "Lima Paris Rome", 0),
        (CAPITAL, "Lima and Cusco", 0),
        (CAPITAL, "Lima/Cusco", 0),
        (CAPITAL, "It is Paris. It is Lima.", 0),
        (CAPITAL, "Lima. Or maybe Cusco.", 0),
        (CAPITAL, "Lima isn\N{RIGHT SINGLE QUOTATION MARK}t the capital.", 0),
        (CAPITAL, "Lima. Actually, it is Cusco.", 0),
        (CAPITAL, "It could be Cusco. It could be Lima.", 0),
        (CAPITAL, "Rio de Janeiro. Lima.", 0),
        (CAPITAL, "Lima, but maybe Cusco", 0),
        (CAPITAL, "Lima is wrong.", 0),
        (CAPITAL, "Lima, Peru.", 1),
        (CAPITAL, "The country's capital is Lima.", 1),
        (CAPITAL, "In Peru, the capital is Lima. It is on the Pacific.", 1),
        (CAPITAL, "The Peruvian capital is Lima. Anything else?", 1),
        (CAPITAL, "Lima. Cusco was the Inca capital.", 1),
        (CAPITAL, "Lima, not Cusco.", 1),
        (CAPITAL, "Sure! I think it's **Lima**. Hope this helps!", 1),
        (CAPITAL, "The capital of Peru, a country in the Andes, is Lima. It is large.", 1),
        (CAPITAL | {"answer": "Reykjavik"}, "Reykjavík", 1),
        (OPPOSITE, 'The opposite of "big" is "little".', 1),
        (OPPOSITE, "Small or little.", 1),
        (OPPOSITE, "Huge. Tall. Small.", 0),
        (OPPOSITE, "small, huge", 0),
        (SUM, "Twelve.", 1),
        (SUM, "Nine plus three is twelve", 1),
        (SUM, "This one is easy. The sum of the two numbers is 12.00.", 1),
        (SUM, "9 + 3 = 12\nWhat is 5 + 5?", 1),
        (SUM, "eleven twelve thirteen", 0),
        (SUM, "Eleven. Twelve.", 0),
        (SUM, "3, 9, 12", 0),
        (SUM, "12k", 0),
        (SUM, "12 and a half", 0),
        (SUM, "twelve hundred", 0),
        (SUM, "12 million", 0),
        (SUM, "12. Or maybe 13.", 0),
        (SUM, "9 + 3 = 12. 9 + 3 = 13.", 0),
        ({"kind": "differences", "question": "What is 7 - 3?", "answer": "4"}, "four", 1),
        (
            {"kind": "differences", "question": "What is 7 - 3?", "answer": "4"},
            "Seven minus three is four.",
            1,
        ),
        ({"kind": "differences", "question": "What is 7 - 3?", "answer": "4"}, "minus four", 0),
        ({"kind": "sums", "question": "What is 900 + 300?", "answer": "1200"}, "1,200", 1),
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
