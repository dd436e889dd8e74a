import json
import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.errors import UsageError
from covey.llm.tasks.alphabet_sort import AlphabetSort
from covey.llm.tasks.countdown import Countdown
from covey.llm.tasks.generated import Drawn
from covey.llm.tasks.reverse_text import ReverseText
from covey.llm.tasks.wordle import Wordle
from dialogue import played

Guess = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "guess.py"))["Guess"]

# At their narrowest, where problems are most likely to collide.
TASKS = [
    ReverseText(name="reverse-text", max_words=1, max_letters=3),
    AlphabetSort(name="alphabet-sort", max_turns=2, max_names=1, sort_by="first"),
    Wordle(name="wordle", letters=3),
    Countdown(name="countdown", numbers=2, max_number=5, max_target=5),
    Guess(),
]
every_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)
seeds = st.integers(0, 2**63 - 1)


def texts(problems):
    return [json.dumps(problem.data) for problem in problems]


@every_task
@settings(max_examples=5)
@given(seed=seeds, step=st.integers(0, 10_000), eval_seed=seeds)
def test_training_and_evaluation_never_overlap(task, seed, step, eval_seed):
    drawn = Drawn(task.problem)
    training, evaluation = texts(drawn.training(seed, step, 100)), texts(drawn.evaluation(eval_seed, 30))
    assert len(training) == 100 and len(set(evaluation)) == len(evaluation) > 0
    assert not set(training) & set(evaluation)


@every_task
def test_the_seed_and_the_step_decide_the_problems(task):
    first = Drawn(task.problem).training(1, 2, 8)
    assert first == Drawn(task.problem).training(1, 2, 8)
    assert Drawn(task.problem).training(1, 3, 8) != first != Drawn(task.problem).training(2, 2, 8)


@every_task
@pytest.mark.parametrize("text", ["", " ".join(map(str, range(1, 101)))], ids=["empty", "1 to 100"])
def test_silence_and_counting_earn_nothing(task, text):
    for problem in Drawn(task.problem).training(0, 0, 4):
        game = played(task.play(problem.data), text)
        assert game.reward == 0
        assert all(reply.figures["exact"] == reply.figures["format"] == 0 for reply in game.replies)


@pytest.mark.parametrize("kind", [ReverseText, AlphabetSort, Wordle, Countdown])
def test_every_setting_is_explained(kind):
    assert all(kind.meaning(key).endswith(".") for key in kind.model_fields)


def test_about_a_fifth_is_held_out():
    assert 70 < len(Drawn(lambda random: random.randrange(500)).evaluation(0, 500)) < 130


def test_one_problem_cannot_be_split():
    drawn = Drawn(lambda random: "always")
    with pytest.raises(UsageError, match="too few"):
        drawn.training(0, 0, 1), drawn.evaluation(0, 1)


def test_a_problem_must_be_plain_data():
    with pytest.raises(UsageError, match="plain data"):
        Drawn(lambda random: {1, 2}).training(0, 0, 1)


def test_the_example_gives_hints_that_lead_to_full_reward():
    game = played(Guess().play(37), "50", "From 1 to 100, I say 25.", "37")
    assert game.prompts[1].startswith("Lower") and game.prompts[2].startswith("Higher")
    assert game.parts == {"found": 1, "nearest": 1}
    assert [reply.figures["exact"] for reply in game.replies] == [0, 0, 1]


def test_the_example_pays_for_the_nearest_miss():
    game = played(Guess(highest=10, turns=3).play(4), "6", "9" * 20, "No idea.")
    assert len(game.replies) == 3
    assert game.parts == pytest.approx({"found": 0, "nearest": 0.8})
