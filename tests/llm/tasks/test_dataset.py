import asyncio
import json
import math
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from covey.errors import UsageError
from covey.llm.tasks.dataset import Dataset
from covey.llm.tasks.protocol import Reply
from dialogue import graded

EXAMPLES = Path(__file__).parents[3] / "examples"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def opened(row, **settings):
    path = Path("rows.jsonl").absolute()
    other = row | {settings.get("prompt", "prompt"): "Another"} if len(row) > 1 else {"prompt": "Another"}
    path.write_text(f"{json.dumps(row)}\n{json.dumps(other)}\n")
    return Dataset(name="dataset", train=str(path), **settings).open()


def episode(row, text, **settings):
    source = opened(row, **settings)
    (problem,) = (problem for problem in source.problems.listed() if problem.label.startswith("line 1 "))
    return graded(source, problem.data, text)


def function(code, name="f"):
    path = Path(f"{name}.py").absolute()
    path.write_text(code)
    return f"{path}:{name}"


@pytest.mark.parametrize(
    ("answer", "text", "reward"),
    [
        ("New York", " new\n york ", 1),
        ("New York", "It is New York", 0),
        ("cafe\u0301", "Café", 1),
        ("4", "", 0),
        (4, "4", 1),
        (4.0, "4", 1),
        ("4.0", "4", 1),
        ("1.20E+01", "12", 1),
        ("1.10", "1.1", 0),
        (0, "0", 1),
        (1e-7, "0.0000001", 1),
        (1e-7, "0", 0),
        (4, "4 5", 0),
        (True, "true", 1),
    ],
)
def test_exact(answer, text, reward):
    result = episode({"prompt": "Q", "answer": answer}, text)
    assert (result.prompts, result.parts) == (["Q"], {"exact": reward})
    assert result.replies[0].figures == {"exact": reward, "format": bool(text)}


@pytest.mark.parametrize(
    ("answer", "text", "reward", "marked"),
    [
        (0.5, r"So \boxed{\frac{1}{2}}.", 1, 1),
        (r"Expand, to get $\boxed{x^2+2x+1}$.", r"\boxed{(x+1)^2}", 1, 1),
        (r"$\sqrt{8}$", r"\boxed{2\sqrt{2}}", 1, 1),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1, 1),
        (r"\sqrt{8}", r"\boxed{3}", 0, 1),
        ("7", "7", 0, 0),
    ],
)
def test_math(answer, text, reward, marked):
    result = episode({"prompt": "Q", "answer": answer}, text, reward="math")
    assert result.parts == {"math": reward}
    assert result.replies[0].figures == {"exact": reward, "format": marked}


@pytest.mark.parametrize(("reward", "form"), [("exact", "{}"), ("math", r"\boxed{{{}}}")])
@pytest.mark.parametrize("answer", [1, "18", 100])
def test_a_list_of_numbers_earns_nothing(reward, form, answer):
    row = {"prompt": "Q", "answer": answer}
    assert episode(row, form.format(answer), reward=reward).reward == 1
    assert episode(row, form.format(", ".join(map(str, range(1, 101)))), reward=reward).reward == 0


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": "Q", "gold": "1"}, {}, r'only "prompt", "gold". Set task\.answer'),
        ({"prompt": "Q", "answer": " "}, {}, 'line 1 of rows.jsonl, "answer" is empty'),
        ({"prompt": "Q", "answer": math.nan}, {}, "is empty"),
        ({"prompt": "Q", "answer": ["a"]}, {}, "not text or a number"),
        ({"prompt": "Q", "answer": "@@"}, {"reward": "math"}, "cannot be read as mathematics"),
        ({"prompt": "Q"}, {"reward": "/absent/r.py:f"}, "there is no such file"),
    ],
)
def test_mistakes_are_found_at_open(row, settings, message):
    with pytest.raises(UsageError, match=message):
        opened(row, **settings)


@pytest.mark.parametrize("reward", ["exakt", "r.py", [], ["math", "math"], ["a.py:f", "b.py:f"]])
def test_a_reward_must_be_known_and_named_once(reward):
    with pytest.raises(ValidationError, match=r"task\.reward"):
        Dataset(name="dataset", train="rows.csv", reward=reward)


@pytest.mark.parametrize(
    ("prompt", "completion"), [("Hi", "Yes"), (CHAT, [{"role": "assistant", "content": "Yes"}])]
)
def test_a_function_is_offered_what_trl_offers(prompt, completion):
    reward = function(
        "import json\ndef f(**all):\n json.dump(all, open('seen', 'w'), default=id)\n return [2]"
    )
    result = episode({"q": prompt, "level": 3}, Reply("Yes", (5, 6), True), prompt="q", reward=reward)
    assert (result.parts, result.replies[0].figures["format"]) == ({"f": 2}, 0)
    assert math.isnan(result.replies[0].figures["exact"])  # there is no answer to be right about
    seen = json.loads(Path("seen").read_text())
    assert all(map(seen.pop, ("trainer_state", "log_metric", "log_extra")))
    assert seen == {
        "prompts": [prompt],
        "q": [prompt],
        "completions": [completion],
        "completion_ids": [[5, 6]],
        "level": [3],
    }


@pytest.mark.parametrize(
    "code",
    [
        "def f(completions, top_score, scale=1): return [top_score[0] * scale]",
        "import numpy\ndef f(completions): return numpy.array([3.0])",
        "import numpy\ndef f(*args, prompts): return (numpy.float32(3),)",
        "import asyncio\nasync def f(completions):\n await asyncio.sleep(0)\n return [3]",
        "class F:\n def __call__(self, completions): return [3]\nf = F()",
    ],
)
def test_functions_of_every_kind_work_even_inside_an_event_loop(code):
    async def notebook():
        return episode({"prompt": "Q", "Top Score": 3}, "A", reward=function(code))

    assert asyncio.run(notebook()).parts == {"f": 3}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(completions, solution, **rest): ...", r'no column "solution".*f\.py:f asks'),
        ("def f(completions, answer): ...", '"answer" is empty'),
        ("def f(completions, /): ...", "must be a function"),
        ("def g(completions): ...", 'no class or function "f"'),
        ("1 / 0", r"(?s)ZeroDivisionError.*line 1"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_open(code, message):
    with pytest.raises(UsageError, match=message):
        opened({"prompt": "Q", "answer": ""}, reward=function(code))


@pytest.mark.parametrize("value", ["1.0", "None", "[]", "[1, 2]", "['1']", "[[1]]", "{0: 1}"])
def test_a_wrong_return_value_is_explained(value):
    with pytest.raises(TypeError, match="one number or None for each completion"):
        episode({"prompt": "Q"}, "A", reward=function(f"def f(completions): return {value}"))


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_an_exception_is_not_a_reward(kind):
    with pytest.raises(ZeroDivisionError):
        episode({"prompt": "Q"}, "A", reward=function(f"{kind} f(completions): return [1 / 0]"))


def test_none_and_nan_never_become_zero():
    none = function("def none(completions): return [None]", "none")
    nan = function("def nan(completions): return [float('nan')]", "nan")
    row = {"prompt": "Q", "answer": "A"}
    assert episode(row, "A", reward=none).parts == {"none": None}
    assert episode(row, "A", reward=["exact", none]).parts == {"exact": 1, "none": None}
    assert math.isnan(episode(row, "A", reward=["exact", nan]).reward)


def test_the_example_prefers_right_then_brief():
    file = EXAMPLES / "sums.csv"
    source = Dataset(name="dataset", train=str(file), reward=f"{EXAMPLES}/reward.py:brief").open()
    assert source.files == [file, file.with_name("reward.py")]
    for _, row in source.problems.listed():
        texts = [row["answer"], f"I make it {row['answer']}.", "", " ".join(map(str, range(1, 101)))]
        short, long, empty, listing = (graded(source, row, text).reward for text in texts)
        assert short > long > empty == listing == 0


def test_a_column_for_a_reward_function_may_be_longer_than_a_prompt():
    reward = function("def f(completions, tests):\n    return [len(one) for one in tests]")
    assert episode({"prompt": "Q", "tests": "x" * 3_000_000}, "A", reward=reward).reward == 3_000_000
