import hashlib

import pytest

from covey.llm.tasks.alphabet_sort import AlphabetSort
from covey.llm.tasks.concision import Concision
from covey.llm.tasks.countdown import Countdown
from covey.llm.tasks.generated import Drawn
from covey.llm.tasks.protocol import Problem
from covey.llm.tasks.reverse_text import ReverseText
from covey.llm.tasks.splits import Rows, divide
from covey.llm.tasks.twins import plain
from covey.llm.tasks.wordle import Wordle


def chat(system, user, role="system"):
    return [{"role": role, "content": system}, {"role": "user", "content": user}]


def table(rows):
    return [Problem(f"row {i}", row) for i, row in enumerate(rows)]


def sides(problems, name="n"):
    trained = {problem.data[name] for step in range(4) for problem in problems.training(0, step, 1000)}
    return trained, {problem.data[name] for problem in problems.evaluation(0, 10**4)}


def hashed_out(text, one_in):
    return int(hashlib.sha256(text.encode()).hexdigest()[:16], 16) % one_in == 0


SPELLINGS = {
    "case": str.upper,
    "no question mark": lambda text: text[:-1],
    "exclamation": lambda text: text[:-1] + "!!",
    "curly apostrophe": lambda text: text.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}"),
    "no apostrophe": lambda text: text.replace("'", ""),
    "no accent": lambda text: text.replace("é", "e"),
    "full width": lambda text: text.replace("?", "\N{FULLWIDTH QUESTION MARK}"),
    "invisible": lambda text: text.replace("caf", "ca\N{ZERO WIDTH SPACE}f"),
    "quoted": lambda text: f"“{text}”",
    "spacing": lambda text: text.replace(" + ", "+").replace("?", " ?"),
    "system": lambda text: chat("Be brief.", text),
    "developer": lambda text: chat("Be brief.", text, "developer"),
    "a system for each row": lambda text: chat(f"Ticket {hashlib.sha256(text.encode()).hexdigest()}", text),
}


@pytest.mark.parametrize("respelt", SPELLINGS.values(), ids=SPELLINGS)
def test_twins_fall_on_one_side(respelt):
    first = [{"n": n, "prompt": f"What's the café's bill of {n} + 2?"} for n in range(200)]
    second = [row | {"prompt": respelt(row["prompt"])} for row in first]
    trained, held = sides(divide(table(first + second), None, "prompt"))
    assert not trained & held and len(trained | held) == 200 and 10 <= len(held) <= 35
    assert sides(divide(table(second[::-1] + first), None, "prompt")) == (trained, held)
    assert sides(divide(table(first), table(second[:50]), "prompt")) == ({*range(50, 200)}, {*range(50)})


@pytest.mark.parametrize(
    "texts",
    [
        ("2 + 3", "2 - 3", "2 * 3", "2 / 3", "2^3", "23", "2.3", "2,3", "2:3", "2 3"),
        ("Is 5 odd?", "Is -5 odd?", "Is .5 odd?", "Is 5! odd?", "Is 5% odd?", "Is $5 odd?"),
        ("x = y", "x != y", "x ≠ y", "x < y", "x-y", "x y"),
        ("2³", "23"),
        ("f(x)", "f'(x)", "f''(x)"),
        ("C", "C#", "C++"),
        ("?", "!", "..."),
        ("कल", "काल", "कुल"),
    ],
)
def test_what_changes_the_meaning_is_kept(texts):
    assert len({*map(plain, texts)}) == len(texts)


def test_a_file_with_no_twins_is_split_by_the_hash_of_each_prompt():
    rows = [{"n": n, "prompt": f"Is {n} Prime?"} for n in range(300)]
    _, held = sides(divide(table(rows), None, "prompt"))
    assert held == {n for n in range(300) if hashed_out(f"user: Is {n} Prime?", 10)}


@pytest.mark.parametrize(("questions", "others"), [(1, 0), (3, 0), (1, 500)])
def test_system_messages_that_hold_the_problem_tell_rows_apart(questions, others):
    prompts = [chat(f"Passage {n}", f"Summarise it in {n % questions} words.") for n in range(200)]
    rows = [{"n": n, "prompt": x} for n, x in enumerate([*prompts, *(f"Say {n}" for n in range(others))])]
    _, held = sides(divide(table(rows), None, "prompt"))
    texts = [f"system: {system['content']}\nuser: {user['content']}" for system, user in prompts]
    assert held & {*range(200)} == {n for n, text in enumerate(texts) if hashed_out(text, 10)}


@pytest.mark.parametrize(("questions", "answers"), [(200, False), (12, True)])
def test_a_question_under_many_personas_is_one_problem(questions, answers):
    rows = [
        {
            "n": n,
            "prompt": chat(f"You are number {persona}.", f"Double {n}."),
            "answer": 2 * n if answers else None,
        }
        for n in range(questions)
        for persona in range(15)
    ]
    trained, held = sides(divide(table(rows), None, "prompt"))
    assert held and not trained & held


def test_questions_that_each_have_personas_of_their_own_are_twins():
    rows = [{"n": n % 50, "prompt": chat(f"You are number {n}.", f"Describe {n % 50}.")} for n in range(750)]
    trained, held = sides(divide(table(rows), None, "prompt"))
    assert held and not trained & held


def test_tasks_with_other_fields_are_twins_unless_those_make_another_game():
    asked = [
        {"id": f"{n} {system}", "prompt": f"Double {n}", "system_prompt": system, "answer": 2 * n}
        for n in range(100)
        for system in ("Be brief.", "Be kind.")
    ]
    trained, held = sides(Rows(table(asked), None), "answer")
    assert held and not trained & held
    games = [{"prompt": f"Guess, in {n % 20} turns.", "n": n} for n in range(100)]
    assert sides(Rows(table(games), None))[1] == {game["n"] for game in games if hashed_out(repr(game), 10)}


def test_twins_that_a_task_makes_up_fall_on_one_side():
    def problem(random):
        n = random.randrange(100)
        return {"n": n, "text": random.choice(["say {}", "Say {}?", "SAY {}"]).format(n)}

    trained, held = sides(Drawn(problem))
    assert not trained & held and len(trained | held) == 100 and 10 <= len(held) <= 35


@pytest.mark.parametrize("task", [AlphabetSort, Concision, Countdown, ReverseText, Wordle])
def test_the_built_in_tasks_have_no_twins(task):
    draw = task(name="any").problem
    assert Drawn(draw).evaluation(0, 40) == Drawn(draw).split_by_text().evaluation(0, 40)
