import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from covey.errors import UsageError
from covey.llm.graders import symbolic
from covey.llm.tasks import data_files
from covey.llm.tasks.gsm8k import Gsm8k
from covey.llm.tasks.protocol import Problem
from dialogue import played

HUNDRED = [str(number) for number in range(1, 101)]


def rows(word, answer="18"):
    return [{"question": f"{word} {n}?", "answer": "Work.\n" * n + f"#### {answer}"} for n in range(1, 6)]


def file(word, answer="18"):
    path = Path(f"{word}.jsonl").absolute()
    path.write_text("\n".join(map(json.dumps, rows(word, answer))))
    return str(path)


def episode(text, answer="18", **settings):
    source = Gsm8k(name="gsm8k", train=file("Train", answer), **settings).open()
    return played(source.play(source.problems.training(0, 0, 1)[0].data), text)


@pytest.fixture
def fetched(monkeypatch):
    calls = []

    def hub(source, split):
        calls.append((source, split))
        return (Problem(f"row of {split}", row) for row in rows(f"Hub {split}"))

    monkeypatch.setattr(data_files, "_hub", hub)
    return calls


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"First \boxed{3}, no: $\boxed{ 18 }$.", "18"),
        ("#### Step 1\n9 + 9\n#### 18", "18"),
        (r"\boxed{\$18.00}", "18"),
        (r"\boxed{1250}", "1,250"),
        (r"\boxed{1{,}250}", "1250"),
        ("\\boxed{\u22123}", "-3"),
    ],
)
def test_plain_numbers_are_graded_without_math_verify(text, answer, monkeypatch):
    monkeypatch.delattr(symbolic, "equal")
    result = episode(text, answer)
    assert r"\boxed" in result.prompts[0]
    assert (result.parts, result.replies[0].figures) == ({"correct": 1}, {"exact": 1, "format": 1})
    assert episode(text, "19").reward == 0


@pytest.mark.parametrize(
    "text", [r"\boxed{\sqrt{324}}", r"\boxed{2 \cdot 9 \text{ eggs}}", r"\boxed{x = 18}"]
)
def test_other_spellings_go_to_math_verify(text):
    assert (episode(text).reward, episode(text, "19").reward) == (1, 0)


@pytest.mark.parametrize(
    "text",
    ["", "It is 18.", r"\boxed{18", r"\boxed{}", r"\boxed{18} \boxed{17}", r"\boxed{10 8}", r"\boxed{-18}"],
)
def test_an_unmarked_or_wrong_answer_earns_nothing(text):
    assert episode(text).parts == {"correct": 0}


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("#### **18**", 1),
        ("#### 18 eggs a day", 1),
        (r"\boxed{18 x}", 0),
        (r"\boxed{18 \text{ million}}", 0),
        (r"\boxed{18 \text{ or maybe 19}}", 0),
        (r"<think>\boxed{18}", 0),
    ],
)
def test_units_are_allowed_but_hedges_and_unfinished_thoughts_are_not(text, reward):
    assert episode(text).reward == reward


@pytest.mark.parametrize(
    ("answer", "reward"),
    [("17=18", 0), ("18 = 17", 0), ("x = 17 = 18", 0), ("9 + 9 = 18", 1), ("18.0 = 18", 1)],
)
def test_an_equation_may_not_offer_two_numbers(answer, reward):
    assert episode(rf"\boxed{{{answer}}}").reward == episode(f"#### {answer}").reward == reward


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("form", ["{}", r"\boxed{{{}}}", "#### {}"])
@pytest.mark.parametrize("gap", [" ", ", "])
def test_a_list_of_numbers_earns_nothing(marked, form, gap):
    for answer in ("1", "18", "100"):
        assert episode(form.format(gap.join(HUNDRED)), answer, marked=marked).reward == 0


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("She has 20 - 2 = 18 eggs.", 1),
        ("#### 1. Subtract\nThat leaves $18.", 1),
        ("It takes 17-18", 0),
        ("It takes between 17 and 18.", 0),
        ("It is 17 eggs, or maybe 18 eggs.", 0),
        ("16. 17. 18.", 0),
        ("17? 18?", 0),
        ("It is not 18.", 0),
        ("It is 18, not 17.", 1),
        ("It is 5/18", 0),
        ("It is 36/2", 1),
        ("It is 18 million.", 0),
        ("It is eighteen.", 1),
        ("She sells 9 + 9 = 18. 18 eggs!", 1),
        ("It is -18.", 0),
        ("It is 17 or 18.", 0),
        ("Perhaps 16, 17 and 18.", 0),
        (r"\boxed{17}, not 18", 0),
    ],
)
def test_the_last_number_can_stand_in_for_a_mark(text, reward):
    result = episode(text, marked=False)
    assert result.replies[0].figures == {"exact": reward, "format": "boxed" in text}
    assert result.reward == reward


def test_a_reply_can_neither_hang_a_thread_nor_run_code(tmp_path):
    code = f"open('{tmp_path}/ran', 'w')"
    texts = [r"\boxed{9^{9^{9^9}}}", rf"\boxed{{{code}}}", r"\boxed{" * 50_000, r"\boxed{6 \cdot 3}"]
    with ThreadPoolExecutor(1) as pool:
        assert [result.reward for result in pool.map(episode, texts, timeout=60)] == [0, 0, 0, 1]
    assert not (tmp_path / "ran").exists()


def test_max_lines_keeps_the_short_solutions():
    source = Gsm8k(name="gsm8k", train=file("Train"), test=file("Test"), max_lines=2).open()
    questions = [problem.data["question"] for problem in source.problems.listed()]
    assert questions == ["Train 1?", "Train 2?", "Test 1?", "Test 2?"]
    assert [path.name for path in source.files] == ["Train.jsonl", "Test.jsonl"]


def test_an_answer_that_cannot_be_graded_is_refused():
    with pytest.raises(UsageError, match=r"line 1 of Train\.jsonl.*cannot be read"):
        episode("", answer="")


def test_the_hub_is_the_default(fetched):
    problems = Gsm8k(name="gsm8k").open().problems
    assert fetched == [("openai/gsm8k:main", "train"), ("openai/gsm8k:main", "test")]
    assert problems.evaluation(0, 1)[0].label == "row of test"


def test_the_hub_is_left_alone_until_its_rows_are_needed(fetched):
    assert Gsm8k(name="gsm8k", train=file("Train")).open().problems.evaluation(0, 1)
    problems = Gsm8k(name="gsm8k", test=file("Test")).open().problems
    assert problems.evaluation(0, 9) == list(problems.listed()) and not fetched
    assert problems.training(0, 0, 1)[0].label == problems.training(0, 1, 1)[0].label == "row of train"
    assert len(fetched) == 1
