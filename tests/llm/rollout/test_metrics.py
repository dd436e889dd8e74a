import pytest

from covey.llm.engine.protocol import Completion
from covey.llm.rollout.episodes import Episode, Turn
from covey.llm.rollout.metrics import summarise
from covey.llm.tasks.protocol import Reply


def episode(*figures):
    turns = [Turn([], Completion([1]), Reply("")) for _ in figures]
    for turn, noted in zip(turns, figures, strict=True):
        turn.reply.note(**noted)
    return Episode(turns=turns, reward=0.0)


@pytest.mark.parametrize("name", ["metrics/correct_answer", "won", "exact"])
def test_an_outcome_at_a_turn_is_over_all_the_episodes_that_got_there(name):
    won, lost = episode({name: 1}), episode({}, {}, {name: 0})
    metrics = summarise([won, episode({}, {name: 1}), *[lost] * 18], by_turn=True)
    assert [metrics[f"turn-{turn}/{name}"] for turn in (1, 2, 3)] == pytest.approx([1 / 20, 1 / 19, 0])
    assert metrics[name] == pytest.approx(2 / 20)


@pytest.mark.parametrize("name", ["exact", "format", "invalid_word"])
def test_a_share_that_only_successes_note_is_of_all_the_episodes_it_applies_to(name):
    episodes = [episode({name: True}), episode({}), episode({}), episode({}), episode({name: None})]
    assert summarise(episodes, by_turn=False)[name] == 0.25
    assert summarise(episodes[1:], by_turn=False).get(name) is None


def test_a_measurement_that_some_turns_lack_is_not_padded_with_zeros():
    metrics = summarise([episode({"gap": 8}, {"gap": 2}), episode({}, {"gap": 4})], by_turn=True)
    assert (metrics["turn-1/gap"], metrics["turn-2/gap"], metrics["gap"]) == (8, 3, 4.5)
