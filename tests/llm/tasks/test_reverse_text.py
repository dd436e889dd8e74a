import time
from difflib import SequenceMatcher
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.llm.tasks.reverse_text import ReverseText
from dialogue import played


def task(**settings):
    return ReverseText(name="reverse-text", **settings)


def tagged(text):
    return f"<reversed_text>{text}</reversed_text>"


@given(st.integers(), st.integers(1, 30), st.integers(3, 6), st.booleans())
def test_gold_earns_full_reward(seed, words, letters, tags):
    reverse = task(min_words=words, max_words=words, max_letters=letters, tags=tags)
    text = reverse.problem(Random(seed))
    assert len(text.split()) == words and max(map(len, text.split())) <= letters
    gold = "".join(reversed(text))
    game = played(reverse.play(text), f"Here: {tagged(gold)}" if tags else f"{gold}\n")
    assert game.prompts[0].endswith(text) and ("<reversed_text>" in game.prompts[0]) == tags
    assert game.parts == {"similarity": 1}
    assert game.replies[0].figures == {"exact": 1, "format": 1}


@given(st.text("abc", max_size=30), st.text("abc", min_size=1, max_size=30))
def test_reward_is_difflibs_ratio_with_the_prediction_first(answer, text):
    expected = SequenceMatcher(None, answer, text[::-1]).ratio()
    assert played(task().play(text), tagged(answer)).reward == pytest.approx(expected)


def test_copying_never_solves_it():
    reverse, random = task(max_words=1, max_letters=3), Random(0)
    assert all(text != text[::-1] for text in (reverse.problem(random) for _ in range(500)))


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "tac",
        "<reversed_text>tac",
        "tac</reversed_text>",
        "</reversed_text>tac<reversed_text>",
        "".join(map(tagged, ["tac", "cta", "act", "tac"])),
        f"<think>{tagged('tac')}",
        f"<think>{tagged('tac')}</think>",
    ],
)
def test_a_reply_without_one_answer_earns_nothing(reply):
    game = played(task().play("cat"), reply)
    assert game.reward == 0
    assert game.replies[0].figures == {"exact": 0, "format": 0}


def test_thinking_and_naming_the_tag_do_no_harm():
    reply = f"<think>{tagged('act')}? No.</think> In <reversed_text> tags: {tagged('tac')}"
    assert played(task().play("cat"), reply).reward == 1


def test_a_bare_list_of_candidates_pays_for_its_length():
    reply = " ".join(["tac", "cta", "act", "atc", "tca"] * 20)
    assert played(task(tags=False).play("cat"), reply).reward == pytest.approx(6 / (len(reply) + 3))


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("piece", ["e ", "<reversed_text>"])
def test_a_runaway_reply_is_graded_quickly(tags, piece):
    start = time.process_time()
    assert played(task(tags=tags).play("eel tee " * 24), tagged(piece * 500_000)).reward < 0.001
    assert time.process_time() - start < 2


def test_an_empty_range_is_refused():
    with pytest.raises(ValueError, match=r"task\.min_words = 6 .* task\.max_words = 5"):
        task(min_words=6)
