import re
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.llm.graders import f1

WORDS = st.sampled_from(
    ["The", "a", "an", "cat", "Cat,", "cat's", "(dog)", "well-known", "$40", "1,000", "!"]
)
TEXTS = st.lists(WORDS, max_size=6).map(" ".join)


def squad_tokens(text):
    """The normalisation of SQuAD's evaluation script."""
    text = "".join(character for character in text.lower() if character not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def squad_f1(answer, reply):
    wanted, given = squad_tokens(answer), squad_tokens(reply)
    same = sum(min(wanted.count(word), given.count(word)) for word in set(wanted))
    return 2 / (len(given) / same + len(wanted) / same) if same else 0


@given(st.lists(TEXTS.filter(squad_tokens), min_size=1, max_size=3), TEXTS)
def test_english_is_scored_as_squad_scores_it(answers, reply):
    assert f1.score(answers, reply) == pytest.approx(max(squad_f1(x, reply) for x in answers))
    assert f1.matches(answers, reply) == (squad_tokens(reply) in map(squad_tokens, answers))


@pytest.mark.parametrize(
    ("cell", "reply", "score"),
    [
        ("¿Qué?", "«qué»", 1),
        ("北京大学", "北京。", 2 / 3),
        ("A", "a.", 1),
        ("A", "the", 0),
        ("+", "+", 1),
        ("+", "-", 0),
        ("+", "", 0),
        (3.5, "35", 0),
        ("-5", "5", 0),
        ({"text": ["Lima", "in Lima, Peru"], "answer_start": [3, 0]}, "Lima Peru", 0.8),
    ],
)
def test_what_squads_own_rules_would_get_wrong(cell, reply, score):
    assert f1.score(f1.right_answers(cell), reply) == pytest.approx(score)
