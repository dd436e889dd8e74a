"""Budgets, schedules and checkpoints, on a trainer and a task that are scripted."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run import checkpoint
from covey.run.folder import RunFolder
from covey.run.loop import Loop
from covey.run.progress import Progress
from covey.run.protocols import Evaluation
from covey.run.provenance import Dependencies
from covey.run.writer import RunWriter
from runs import index, rows


@dataclass
class Scripted:
    """The trainer, its model and the task in one."""

    kind = "scripted"
    rewards: list
    samples: int = 10
    at: int = 0
    checks: dict = field(default_factory=dict)

    def step(self):
        self.at += 1
        return {"samples": self.samples}

    def model(self):
        return self

    def save(self, folder):
        (folder / "at").write_text(str(self.at))

    def state(self):
        return {"at": np.array(self.at)}

    def blocks(self):
        return {}

    def evaluate(self, model):
        reward = self.rewards[model.at]
        if isinstance(reward, BaseException):
            raise reward
        reward, failed = reward if isinstance(reward, tuple) else (reward, 0)
        return Evaluation(reward, 0.0, 4, {"failed": failed})


@pytest.fixture(autouse=True)
def _scripted_checkpoints(monkeypatch):
    monkeypatch.setattr(
        checkpoint, "load_model", lambda folder: Scripted([], at=int((folder / "at").read_text()))
    )


def play(script, **tables):
    recipe, run = (
        validate(loading.read({"task.name": "gym:None", "method.sigma": 0.1} | tables)),
        RunFolder("run"),
    )
    run.path.mkdir(exist_ok=True)
    writer = RunWriter(run)
    writer.begin(recipe, Dependencies(versions={}, hardware={}, files={}), str(Path.cwd()))
    Loop(recipe, script, script, writer).run(Progress(visible=False))
    return run


def evaluated():
    return [row["step"] for row in rows("run") if "eval/reward" in row]


@pytest.mark.parametrize(("every", "steps"), [(3, [0, 3, 6, 7]), (0, [0, 7]), (7, [0, 7]), (1, [*range(8)])])
def test_evaluations_fall_on_the_first_step_the_schedule_and_the_last(every, steps):
    play(Scripted([0] * 8), budget={"steps": 7}, eval={"every": every})
    assert [row["step"] for row in rows("run")] == [*range(8)]
    assert evaluated() == steps


@pytest.mark.parametrize(
    ("budget", "last"),
    [
        ({"steps": 0}, 0),
        ({"samples": 30}, 3),
        ({"samples": 31}, 4),
        ({"minutes": 1e-12}, 1),
        ({"reward": 0}, 6),
        ({"reward": -5}, 0),
        ({"steps": 9, "samples": 50, "reward": 0, "minutes": 9}, 5),
    ],
)
def test_the_first_budget_reached_ends_the_run(budget, last):
    play(Scripted([*range(-5, 5)]), budget=budget, eval={"every": 2})
    assert rows("run")[-1]["step"] == evaluated()[-1] == index("run")["row"]["step"] == last


def test_the_best_the_latest_and_the_kept_stay_and_no_others():
    script = Scripted([1, 4, 40, 40, 3, 2, 1, 0])
    run = play(script, budget={"steps": 7}, eval={"every": 1}, checkpoint={"minutes": 0, "keep_every": 5})
    assert sorted(int((path / "at").read_text()) for path in run.checkpoints.glob("step-*")) == [0, 2, 5, 7]
    assert (run.choose(best=True), run.index().best.reward) == (run.checkpoint(2), 40)


def test_a_score_with_failed_episodes_is_neither_best_nor_enough():
    run = play(Scripted([1, (99, 3), (None, 4), 2]), budget={"reward": 2}, eval={"every": 1})
    assert run.index().best.step == run.index().latest == 3


def test_counters_pass_two_to_the_31():
    play(Scripted([0] * 4, samples=2**31 - 10), budget={"steps": 3})
    assert [row["samples"] for row in rows("run")] == [step * (2**31 - 10) for step in range(4)]


def test_the_best_model_outlasts_a_reward_that_was_broken_for_a_while():
    rewards = [0, 9, 1, 1, 1]
    play(Scripted(rewards), budget={"steps": 2}, eval={"every": 1})
    run = play(Scripted([None] * 5, at=2), budget={"steps": 3}, eval={"every": 1})
    assert run.index().best.reward is None
    play(Scripted(rewards, at=3), budget={"steps": 4}, eval={"every": 1})
    assert (run.index().best.step, run.index().best.reward) == (1, 9)


def test_an_evaluation_that_was_interrupted_is_made_on_resuming():
    tables = {"budget": {"steps": 4}, "eval": {"every": 2}}
    with pytest.raises(KeyboardInterrupt):
        play(Scripted([0, 0, KeyboardInterrupt()]), **tables)
    assert (index("run")["row"]["step"], evaluated()) == (2, [0])
    run = play(Scripted([0, 0, 9, 0, 1], at=2), **tables)
    assert ([row["step"] for row in rows("run")], evaluated()) == ([0, 1, 2, 3, 4], [0, 2, 4])
    assert run.index().best.step == 2
