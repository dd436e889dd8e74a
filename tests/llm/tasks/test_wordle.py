from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.llm.tasks.wordle import Wordle, feedback
from covey.llm.tasks.words import common_words, dictionary
from dialogue import played

words = st.text("abc", min_size=5, max_size=5)


def task(**settings):
    return Wordle(name="wordle", **settings)


def guesses(*words):
    return [f"<guess>[{word}]</guess>" for word in words]


@pytest.mark.parametrize(
    ("guess", "secret", "marks"),
    [("speed", "abide", "XXYXY"), ("geese", "those", "XXXGG"), ("allow", "label", "YYYXX")],
)
def test_feedback_on_repeated_letters(guess, secret, marks):
    assert feedback(guess, secret) == marks


@given(words, words)
def test_each_letter_is_marked_as_often_as_both_words_have_it(guess, secret):
    marks = feedback(guess, secret)
    assert [mark == "G" for mark in marks] == [a == b for a, b in zip(guess, secret, strict=True)]
    for letter in "abc":
        own = "".join(mark for mark, other in zip(marks, guess, strict=True) if other == letter)
        assert len(own.replace("X", "")) == min(guess.count(letter), secret.count(letter))
        assert "XY" not in own.replace("G", "")  # yellows go to the leftmost


@given(st.integers(), st.integers(3, 6))
def test_gold_earns_full_reward(seed, letters):
    wordle = task(letters=letters)
    secret = wordle.problem(Random(seed))
    assert len(secret) == letters
    game = played(wordle.play(secret), *guesses(secret))
    assert game.parts == {"win": 1, "speed": 1, "letters": 0, "format": 0.2}
    assert game.replies[0].figures["progress"] == letters


def test_a_win_pays_by_its_valid_guesses():
    game = played(task().play("those"), *guesses("geese"), "Hmm.", "<guess> THOSE </guess>")
    assert game.prompts[1] == "G E E S E\nX X X G G\nGuesses left: 5"
    assert game.reward == pytest.approx(1 + 1 / 2 + 0.2 * 2 / 3)
    assert [reply.figures["exact"] for reply in game.replies] == [0, 0, 1]
    assert [reply.figures["progress"] for reply in game.replies] == [2, 2, 5]


@pytest.mark.parametrize("guess", ["T H O S E", "**those**", '"Those."'])
def test_a_guess_may_be_spaced_out_or_quoted(guess):
    assert played(task().play("those"), f"<guess>{guess}</guess>").parts["win"] == 1


def test_a_loss_pays_for_the_last_guess():
    game = played(task(guesses=2).play("those"), *guesses("whose", "shout", "those"))
    assert game.parts == pytest.approx({"win": 0, "speed": 0, "letters": 2 * 0.2 + 2 * 0.1, "format": 0.2})
    assert [reply.figures["progress"] for reply in game.replies] == [4, 3]


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ("those", "invalid_no_guess"),
        (*guesses("cat"), "invalid_length"),
        (*guesses("Crane"), "invalid_repeat"),
        (*guesses("thosx"), "invalid_word"),
    ],
)
def test_two_invalid_moves_in_a_row_end_the_game(reply, kind):
    game = played(task().play("those"), *guesses("crane"), reply, *guesses("geese"), reply)
    assert [reply.figures["valid"] for reply in game.replies] == [1, 0, 1, 0, 0]
    invalid = {name: value for name, value in game.replies[-1].figures.items() if name.startswith("invalid")}
    assert len(invalid) == 4 and invalid[kind] == sum(invalid.values()) == 1
    assert game.parts["letters"] == pytest.approx(0.4)


@pytest.mark.parametrize(
    "reply",
    ["".join(guesses("those", "crane", "those")), *guesses("those crane", "crane] [those", "those,crane")],
)
def test_a_list_of_candidates_earns_nothing(reply):
    assert played(task().play("those"), reply).reward == 0


def test_the_hint_gives_away_only_the_first_letters():
    prompt = next(task(hint=2).play("jelly"))
    assert '"je"' in prompt and "jel" not in prompt
    assert "starts" not in next(task().play("jelly"))
    with pytest.raises(ValueError, match=r"task\.hint = 3 .* task\.letters = 3"):
        task(letters=3, hint=3)


def test_secrets_are_plain_words_that_can_be_guessed():
    secrets = set(common_words(3, 6))
    assert secrets < dictionary()
    assert {"house", "glass", "speed", "focus"} <= secrets
    assert not {"books", "asked", "tried", "paris", "smith", "crap"} & secrets
    assert {"books", "asked", "adieu", "colour"} <= dictionary()
