import pytest

from covey.llm.tasks.answers import answer_in


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("In <a></a> tags: <a> 1 </a>", "1"),
        ("<a>1</a>, so <a>1</a>", "1"),
        ("<a>1</a> or <a>2</a>", ""),
        ("<a>1</a> or 2</a>", ""),
        ("[THINK]<a>2</a>[/THINK]<a>1</a>", "1"),
        ("[THINK]<a>1</a>", ""),
    ],
)
def test_a_reply_has_one_answer_or_none(reply, answer):
    assert answer_in(reply, "a") == answer
