from difflib import SequenceMatcher
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.llm.tasks.alphabet_sort import AlphabetSort
from dialogue import played

PROBLEM = {"by": "last", "turns": [["Anna Young", "Zoe Baker"], ["Mark Lee"]]}
FIRST, SECOND = "Zoe Baker\nAnna Young", "Zoe Baker\nMark Lee // new name!\nAnna Young"


def task(**settings):
    return AlphabetSort(name="alphabet-sort", **settings)


def tagged(turn, text):
    tag = "combined_alphabetical_sorted" if turn else "alphabetical_sorted"
    return f"<{tag}>\n{text}\n</{tag}>"


def gold(problem, tags):
    entries = []
    for turn, new in enumerate(problem["turns"]):
        entries += [(name.lower().split()[:: 1 if problem["by"] == "first" else -1], name) for name in new]
        lines = [name + " // new name!" * (tags and turn > 0 and name in new) for _, name in sorted(entries)]
        yield tagged(turn, "\n".join(lines)) if tags else "\n".join(lines)


@given(st.integers(), st.sampled_from(["first", "last", "either"]), st.booleans())
def test_gold_earns_full_reward(seed, sort_by, tags):
    sort = task(min_turns=3, max_turns=5, min_names=2, sort_by=sort_by, tags=tags)
    problem = sort.problem(Random(seed))
    assert sort_by in (problem["by"], "either")
    game = played(sort.play(problem), *gold(problem, tags))
    assert game.parts == {"similarity": 1}
    assert 3 <= len(game.replies) <= 5
    for new, prompt, reply in zip(problem["turns"], game.prompts, game.replies, strict=True):
        assert 2 <= len(new) <= 5 and ", ".join(new) in prompt and f"{problem['by']} name" in prompt
        assert tags or ("<" not in prompt and "//" not in prompt)
        assert reply.figures == {"exact": 1, "format": 1}


def test_the_longest_list_has_no_ties():
    problem = task(min_turns=6, max_turns=6, min_names=10, max_names=10).problem(Random(0))
    given_names, surnames = zip(*(name.split() for new in problem["turns"] for name in new), strict=True)
    assert len(set(given_names)) == len(set(surnames)) == 60


def test_either_draws_both_orders():
    assert {task().problem(Random(seed))["by"] for seed in range(20)} == {"first", "last"}


def test_case_and_spacing_do_not_matter():
    game = played(task().play(PROBLEM), tagged(0, " ZOE BAKER \r\n\nanna young"), tagged(1, SECOND))
    assert game.reward == 1


@pytest.mark.parametrize("per_turn", [True, False])
def test_the_power_comes_before_or_after_the_mean(per_turn):
    wrong = "Anna Young\nZoe Baker"
    near = SequenceMatcher(None, wrong.lower(), FIRST.lower()).ratio()
    sort = task(similarity_power=3, power_per_turn=per_turn)
    game = played(sort.play(PROBLEM), tagged(0, wrong), tagged(1, SECOND))
    assert game.reward == pytest.approx((near**3 + 1) / 2 if per_turn else ((near + 1) / 2) ** 3)
    assert [reply.figures["exact"] for reply in game.replies] == [0, 0]


def test_a_missing_mark_is_a_mistake():
    game = played(task().play(PROBLEM), tagged(0, FIRST), tagged(1, SECOND.replace(" // new name!", "")))
    assert 0.5 < game.reward < 1
    assert [reply.figures["exact"] for reply in game.replies] == [1, 0]


@pytest.mark.parametrize(
    "replies",
    [
        (FIRST, SECOND),
        (tagged(1, FIRST), tagged(0, SECOND)),
        (tagged(0, "Anna Young\nZoe Baker") + tagged(0, FIRST), tagged(1, FIRST) + tagged(1, SECOND)),
    ],
)
def test_no_tags_wrong_tags_or_several_lists_earn_nothing(replies):
    game = played(task().play(PROBLEM), *replies)
    assert game.reward == 0
    assert all(reply.figures == {"exact": 0, "format": 0} for reply in game.replies)


def test_a_bare_list_of_candidates_earns_next_to_nothing():
    assert played(task(tags=False).play(PROBLEM), f"{FIRST}\n{SECOND}\n" * 50).reward < 1e-6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_turns": 4}, "task.min_turns = 4 .* task.max_turns = 3"),
        ({"min_names": 6}, "task.min_names = 6 .* task.max_names = 5"),
        ({"min_turns": 1, "max_turns": 1, "max_names": 1}, "nothing to sort"),
        ({"max_turns": 13}, "task.max_turns = 13 .* 65 names"),
    ],
)
def test_contradictions_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        task(**settings)
