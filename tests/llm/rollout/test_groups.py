"""Reward functions that compare the replies to one prompt."""

import json
import math
import sys
from pathlib import Path

import pytest

import tiny
from covey import RunError
from covey.run import sigma_search
from covey.run.protocols import merge_results

VOTE = "[float(text == max(sorted(completions), key=completions.count)) for text in completions]"
LETTERS = "[len(set(text)) for text in completions]"


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def opened(model, reward, method="lora-es", changes=None, before=""):
    """A task whose reward is this expression, and which records its calls."""
    Path("rows.csv").write_text("prompt\n" + "".join(f"{n}?\n" for n in range(200)))
    Path("r.py").write_text(
        "import json, time\n"
        "def f(prompts, completions):\n"
        "    with open('calls', 'a') as file: print(json.dumps([prompts, completions]), file=file)\n"
        f"    {before}\n"
        f"    return {reward}\n"
    )
    task = {"name": "dataset", "train": "rows.csv", "reward": "r.py:f", "max_tokens": 3}
    return tiny.opened(tiny.recipe(model, method=method) | {"task": task}, changes)


def calls():
    made = [json.loads(line) for line in Path("calls").read_text().splitlines()]
    Path("calls").unlink()
    return made


def vote_share(groups):
    return sum(max(map(texts.count, texts)) for _, texts in groups) / sum(len(texts) for _, texts in groups)


@pytest.mark.parametrize("method", ["lora-es", "full-es"])
def test_es_grades_every_members_reply_to_a_problem_together_whatever_the_batch(llama, method):
    seen = []
    for changes in ({}, {"compute.chunk": 1}):
        row = opened(llama, VOTE, method, changes)[1].step()
        seen.append(groups := calls())
        assert [(len(prompts), len(set(prompts))) for prompts, _ in groups] == [(6, 1), (6, 1)]
        assert row["train/reward"] == pytest.approx(vote_share(groups)) and row["train/reward"] < 1
    assert seen[0] == seen[1]


def test_each_member_gets_the_reward_of_its_own_reply(llama):
    _, trainer = opened(llama, LETTERS)
    episodes = trainer.graded(merge_results(map(trainer.score, trainer.partition(3)))).episodes
    decode = tiny.tokenizer().decode
    assert [one.reward for one in episodes] == [
        len(set(decode(one.turns[0].completion.content))) for one in episodes
    ]


def test_the_probe_for_sigma_grades_groups(llama):
    opened(llama, VOTE, changes={"method.sigma": "auto", "compute.chunk": 2})[1].probe()
    assert {len(texts) for _, texts in calls()} == {sigma_search.members(6)}


@pytest.mark.parametrize(("method", "sizes"), [("dapo", [4]), ("joint", [6, 4])])
def test_dapo_and_joint_grade_a_prompts_completions_together(llama, method, sizes):
    _, trainer = opened(llama, VOTE, method)
    for size in sizes:
        row, groups = trainer.step(), calls()
        assert {(len(prompts), len(set(prompts))) for prompts, _ in groups} == {(size, 1)}
        assert row["train/reward"] == pytest.approx(vote_share(groups))


@pytest.mark.parametrize("before", ["", "assert len(completions) == 6"])
def test_evaluation_gives_a_relative_reward_a_group_on_every_problem(llama, before):
    task, trainer = opened(llama, VOTE, changes={"eval.episodes": 14}, before=before)
    evaluation = task.evaluate(trainer.model())
    groups = [texts for _, texts in calls() if len(texts) == 6]
    assert [texts[0] for texts in groups] == [
        one["messages"][-1]["content"] for one in evaluation.transcripts
    ]
    wins = [texts[0] == max(sorted(texts), key=texts.count) for texts in groups]
    assert evaluation.reward == pytest.approx(sum(wins) / 14) and evaluation.reward < 1


def test_evaluation_samples_few_groups_for_a_reward_that_ignores_them(llama):
    task, trainer = opened(llama, LETTERS, changes={"eval.episodes": 14})
    for one in task.evaluate(trainer.model()).transcripts:
        assert one["reward"] == len(set(one["messages"][-1]["content"]))
    assert sum(len(texts) > 1 for _, texts in calls()) == 11


def test_a_reply_that_only_fills_a_group_cannot_stop_an_evaluation(llama):
    task, trainer = opened(llama, LETTERS)
    expected = task.evaluate(trainer.model())
    greedy = [one["messages"][-1]["content"] for one in expected.transcripts]
    task, trainer = opened(llama, LETTERS, before=f"assert set(completions) <= set({greedy!r})")
    assert task.evaluate(trainer.model()).reward == expected.reward


def test_a_reply_that_breaks_the_function_fails_alone_and_the_rest_are_a_group(llama):
    opened(llama, LETTERS)[1].step()
    groups = [texts for _, texts in calls()]
    bad, size = min(groups[0], key=groups[0].count), "[len(completions)] * len(completions)"
    fault = f"assert {bad!r} not in completions, 'unreadable'"
    with pytest.raises(RunError, match=r"(?s)line \d+ of rows.csv.*unreadable"):
        opened(llama, size, before=fault)[1].step()
    _, trainer = opened(llama, size, changes={"task.on_error": "rank-last"}, before=fault)
    rewards = [one.reward for one in trainer.graded(trainer.score(range(6))).episodes[::2]]
    expected = [math.nan if text == bad else 6 - groups[0].count(bad) for text in groups[0]]
    assert rewards == pytest.approx(expected, nan_ok=True)


def test_a_function_must_answer_for_the_whole_group(llama):
    task, trainer = opened(llama, "[1.0]")
    for work in (trainer.step, lambda: task.evaluate(trainer.model())):
        with pytest.raises(RunError, match=r"for each completion\. It was given 6"):
            work()


def test_a_group_has_the_timeout_of_all_its_replies(llama):
    _, trainer = opened(llama, LETTERS, changes={"task.timeout": 0.2}, before="time.sleep(600)")
    with pytest.raises(RunError, match=r"0\.2 s for each of 6 replies"):
        trainer.step()


def test_a_reward_that_draws_from_the_global_generator_repeats(llama):
    noise = "[random.random() for _ in completions]"
    first, second = (opened(llama, noise, before="import random")[1].step() for _ in range(2))
    assert first["train/reward"] == second["train/reward"] and first["train/std"] > 0
