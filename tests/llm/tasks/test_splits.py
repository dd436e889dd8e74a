import pytest

from covey.errors import UsageError
from covey.llm.tasks import splits
from covey.llm.tasks.protocol import Problem
from covey.llm.tasks.splits import Rows, divide


def table(prompts):
    return [Problem(f"row {i}", {"prompt": prompt}) for i, prompt in enumerate(prompts, 1)]


def numbered(count, word="question"):
    return table(f"{word} {i}" for i in range(count))


def prompts(problems):
    return [problem.data["prompt"] for problem in problems]


def sides(train, test=None):
    problems = divide(train, test, "prompt")
    return set(prompts(problems.training(0, 0, len(train)))), set(prompts(problems.evaluation(0, 10**6)))


def test_each_epoch_visits_every_row_in_a_new_order():
    problems = Rows(numbered(10), [])
    seen = prompts(problem for step in range(5) for problem in problems.training(0, step, 4))
    assert sorted(seen[:10]) == sorted(seen[10:]) == prompts(numbered(10))
    assert seen[:10] != seen[10:]
    assert prompts(Rows(numbered(10), []).training(0, 3, 4)) == seen[12:16]
    assert prompts(problems.training(1, 0, 10)) != seen[:10]


def test_few_rows_are_repeated():
    assert len(Rows(numbered(2), []).training(0, 7, 9)) == 9


def test_an_epoch_is_shuffled_once():
    problems = Rows(numbered(1000), [])
    splits._order.cache_clear()
    for step in range(200):
        problems.training(0, step, 7)
    assert splits._order.cache_info().misses == 2


def test_evaluation_is_a_seeded_sample_or_everything():
    problems = Rows([], numbered(50))
    assert problems.evaluation(0, 10) == problems.evaluation(0, 10) != problems.evaluation(1, 10)
    assert len(set(prompts(problems.evaluation(0, 40)))) == 40
    assert problems.evaluation(3, 99) == numbered(50)


def test_a_tenth_is_held_out_by_content():
    train, test = sides(numbered(2000))
    assert 150 < len(test) < 250 and len(train) + len(test) == 2000 and not train & test
    assert sides(numbered(2000)[::-1] + numbered(500)) == (train, test)


@pytest.mark.parametrize("count", [2, 3, 10])
def test_a_small_file_has_both_sides(count):
    for word in range(300):
        train, test = sides(numbered(count, word))
        assert train and test and not train & test
        assert sides(numbered(count, word)[::-1]) == (train, test)


def test_one_distinct_prompt_is_refused():
    with pytest.raises(UsageError, match="only one distinct prompt"):
        divide(table(["a b", " a  b", [{"role": "user", "content": "a b"}]]), None, "prompt")


def test_test_prompts_are_never_trained_on(caplog):
    assert sides(table("abc"), table("cd")) == ({"a", "b"}, {"c", "d"})
    assert "1 of 3 training rows" in caplog.text
    with pytest.raises(UsageError, match="nothing to train on"):
        divide(table("ab"), table("abc"), "prompt").training(0, 0, 1)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "is empty"),
        (" ", "is empty"),
        ([], "is empty"),
        (7, "neither text nor"),
        ([{"from": "human", "value": "Hi"}], "neither text nor"),
        ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}], "assistant's message"),
        ("cut \ud83d", "half of a character"),
    ],
)
def test_a_bad_prompt_is_named(prompt, message):
    with pytest.raises(UsageError, match=f"row 2.*{message}"):
        divide(table(["fine", prompt]), None, "prompt")


def test_a_prompt_is_the_same_however_its_accents_are_composed():
    rows = [Problem(text, {"prompt": text}) for text in ("Caf\xe9?", "Tea?", "Cafe\u0301?")]
    assert divide(rows[:2], rows[2:], "prompt").training(0, 0, 2) == [rows[1]] * 2
