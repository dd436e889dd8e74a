"""Each task's demonstrations, played in the task itself."""

import json
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from covey import catalog
from covey.errors import UsageError
from covey.llm.tasks import wordle
from covey.llm.tasks.words import common_words
from dialogue import graded, played


def opened(name, rows=(), **settings):
    if rows:
        settings["train"] = str(path := Path("rows.jsonl").absolute())
        path.write_text("\n".join(map(json.dumps, rows)))
    return catalog.task_settings(name, catalog.LANGUAGE)(name=name, **settings).open()


def first_row(name, row, **settings):
    """The task of this row and another like it, and the row as the task holds it."""
    source = opened(name, [row, json.loads(json.dumps(row).replace("Ask", "Other"))], **settings)
    return source, next(x.data for x in source.problems.listed() if x.label.startswith("line 1 "))


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("name", "settings", "part"),
    [
        ("concision", {"max_number": 10**12}, "correct"),
        ("reverse-text", {}, "similarity"),
        ("reverse-text", {"tags": False, "max_words": 30}, "similarity"),
        ("alphabet-sort", {}, "similarity"),
        ("alphabet-sort", {"tags": False, "max_turns": 12, "sort_by": "last"}, "similarity"),
        ("countdown", {}, "correct"),
        ("countdown", {"numbers": 2, "max_number": 5, "max_target": 5, "tags": False}, "correct"),
        ("countdown", {"numbers": 6, "max_number": 100, "max_target": 1000}, "correct"),
        ("wordle", {}, "win"),
        ("wordle", {"letters": 3}, "win"),
        ("wordle", {"letters": 6, "hint": 3, "guesses": 3}, "win"),
    ],
)
def test_a_demonstration_wins_with_no_reply_to_spare(name, settings, part):
    task, random = catalog.task_settings(name, catalog.LANGUAGE)(name=name, **settings), Random(0)
    for problem in (task.problem(random) for _ in range(25)):
        replies = task.open().demonstrate(problem)
        game = played(task.play(problem), *replies)
        assert game.parts[part] == 1 and game.replies == replies
        assert all(reply.figures["format"] and reply.figures.get("valid", 1) for reply in game.replies)


def test_the_wordle_solver_knows_only_the_marks_and_favours_no_split():
    task = wordle.Wordle(name="wordle", letters=3)
    secrets = common_words(3, 3)
    held_out = {problem.data for problem in task.open().problems.evaluation(0, len(secrets))}
    games = {word: [x[8:11] for x in task.demonstrate(word)] for word in secrets if word not in held_out}
    for secret, game in games.items():
        for turn, guess in enumerate(game):
            assert all(wordle.feedback(x, guess) == wordle.feedback(x, secret) for x in game[:turn])
    openings = Counter(game[0] for game in games.values())
    assert len(openings) > len(games) / 2 and sum(len(game) == 1 for game in games.values()) < len(games) / 20
    share = sum(openings[word] for word in held_out) / len(games)
    assert share == pytest.approx(len(held_out) / len(secrets), abs=0.08)
    blind = task.model_copy(update={"guesses": 1})
    assert sum(word in blind.demonstrate(word)[0][8:11] for word in games) < len(games) / 4


@pytest.mark.parametrize(
    ("name", "row", "settings", "reply"),
    [
        ("gsm8k", {"answer": "9*2=<<9*2=18>>18.\n#### 1,800"}, {}, "9*2=18.\n\\boxed{1,800}"),
        ("gsm8k", {"answer": r"So \boxed{18}."}, {}, r"So \boxed{18}."),
        ("gsm8k", {"answer": 18}, {}, r"\boxed{18}"),
        ("dataset", {"answer": 0.5}, {}, "0.5"),
        ("dataset", {"answer": "1/2"}, {"reward": "math"}, r"\boxed{1/2}"),
        ("dataset", {"answer": "Add.\n#### 4"}, {"reward": "math"}, "Add.\n#### 4"),
        ("dataset", {"answer": ["Lima", "Rimac"]}, {"reward": "f1"}, "Lima"),
        ("dataset", {"answer": "yes."}, {"reward": "f1", "choices": ("No", "Yes")}, "Yes"),
        ("dataset", {"answer": "a"}, {"choices": ("A", "a")}, "a"),
        ("dataset", {"answer": "0.5"}, {"reward": "math", "choices": ("1", "1/2")}, "1/2"),
        ("dataset", {"completion": " blue"}, {}, " blue"),
        ("dataset", {"completion": "a guess", "answer": "right"}, {}, "right"),
        ("dataset", {"prompt": chat("Ask", "<think>Hm</think>4")}, {}, "<think>Hm</think>4"),
        (
            "dataset",
            {"prompt": chat("Ask", r"So \boxed{4}"), "answer": 4},
            {"reward": "math"},
            r"So \boxed{4}",
        ),
    ],
)
def test_a_row_is_demonstrated_by_a_reply_that_its_reward_pays(name, row, settings, reply):
    source, data = first_row(name, {"question" if name == "gsm8k" else "prompt": "Ask"} | row, **settings)
    assert source.demonstrate(data) == [reply]
    assert graded(source, data, reply).reward == 1 and graded(source, data, "7").reward == 0


@pytest.mark.parametrize(
    ("row", "earlier"),
    [
        ({"messages": chat("Ask", "b", "c", "d")}, (-2,)),
        ({"prompt": chat("Ask", "b", "c", "d")}, (-2,)),
        ({"prompt": chat("Ask"), "completion": chat("Ask", "b", "c", "d")[1:]}, (-2,)),
        ({"prompt": chat("Ask", "b", "c"), "completion": chat("c", "d")[1:]}, ()),
        ({"prompt": chat("Ask", "b", "c"), "answer": "d"}, ()),
    ],
)
def test_a_conversations_last_reply_is_its_answer(row, earlier):
    source, data = first_row("dataset", row)
    game, (reply,) = graded(source, data, "d"), source.demonstrate(data)
    assert (game.prompts, game.reward, reply.earlier) == ([chat("Ask", "b", "c")], 1, earlier)


def test_an_earlier_turn_that_is_a_held_out_row_is_not_trained_on():
    (test := Path("test.jsonl").absolute()).write_text(json.dumps({"messages": chat("Ask?", "b")}))
    source, data = first_row("dataset", {"messages": chat("Ask", "b", "c", "d", "e", "f")}, test=str(test))
    assert source.demonstrate(data)[0].earlier == (-2,)


def test_an_answer_that_is_no_choice_is_refused():
    rows = [{"prompt": "Ask", "answer": "YES"}, {"prompt": "Other", "answer": "maybe"}]
    with pytest.raises(
        UsageError, match=r'line 2 of rows\.jsonl, the answer "maybe" .* Add it to task\.choices'
    ):
        opened("dataset", rows, choices=("yes", "no"))
