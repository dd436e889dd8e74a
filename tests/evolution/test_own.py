"""A strategy of the user's own, as `file.py:Name`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import covey
from covey import UsageError
from covey.recipe import user_method
from covey.reference import Reference
from runs import ROOT, TOYS, assert_same_state, recipe, rows, train

EXAMPLE = ROOT / "examples/simple_es.py"


def sphere(x):
    return -((x - 0.5) ** 2).sum()


def edited(old, new):
    text = EXAMPLE.read_text()
    assert old in text
    Path("mine.py").write_text(text.replace(old, new))
    return "mine.py:SimpleEs"


def test_the_tutorials_strategy_solves_cartpole():
    tables = {"task.name": "gym:CartPole-v1", "method.name": f"{EXAMPLE}:SimpleEs", "compute.workers": 1}
    assert rows(train(tables, "run", {"budget": {"reward": 475, "steps": 50}}))[-1]["eval/reward"] >= 475


@pytest.mark.parametrize("page", ["own-method.md", "maximize.md"])
def test_the_manuals_code_runs_and_finds_the_optimum(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
        exec(code, names)
    np.testing.assert_allclose(names["result"].x, 0.5, atol=0.05)


def test_a_run_outlives_its_methods_file_and_follows_it(tmp_path, caplog):
    (tmp_path / "old").mkdir()
    helper = tmp_path / "old/simple_es_helper.py"
    helper.write_text("")
    (tmp_path / "old/mine.py").write_text(f"{EXAMPLE.read_text()}\nimport simple_es_helper\n")
    tables = recipe("Track", method="old/mine.py:SimpleEs")
    whole = train(tables, "whole", {"method.momentum": 0.9, "budget.steps": 6})
    run = train(tables, "run", {"method.momentum": 0.9})
    hashed = json.loads((run / "run.json").read_text())["files"]
    assert hashed.keys() >= {str(tmp_path / "old/mine.py"), str(helper)}

    shutil.move("old/mine.py", "mine.py")
    assert covey.evaluate(run).reward == rows(run)[-1]["eval/reward"]
    covey.export(run, tmp_path / "policy.onnx")
    assert covey.load(run).act(np.ones(2)).shape == (1,)
    with pytest.raises(UsageError, match=r"^There is no file .*old/mine.py.*resume it with method.name="):
        covey.resume(run, {"budget.steps": 5})
    with pytest.raises(UsageError, match=r"another recipe: its method\.name is"):
        covey.resume(run, {"method.name": "ars"})

    covey.resume(run, {"budget.steps": 6, "method.name": "mine.py:SimpleEs"}, progress=False)
    assert_same_state(run, whole)
    assert not caplog.messages
    edited("from nothing", "edited")
    covey.resume(run, {"budget.steps": 7}, progress=False)
    assert "mine.py has changed" in caplog.text


@pytest.mark.parametrize("state", ["(0 * mean, 0 * mean)", "jnp.zeros(7)"])
def test_an_edit_that_changes_the_state_is_refused(state):
    Path("mine.py").write_text(text := EXAMPLE.read_text())
    run = train(recipe("Track", method="mine.py:SimpleEs"), "run")
    before = rows(run)
    Path("mine.py").write_text(
        f"""{text}
class SimpleEs(SimpleEs):
    def init(self, mean, key):
        return super().init(mean, key)._replace(own={state})

    def update(self, state, fitness):
        return state
"""
    )
    with pytest.raises(UsageError, match=r"no search\.own.*model\.init"):
        covey.resume(run, {"budget.steps": 5})
    assert rows(run) == before


def test_plain_python_numbers_lists_and_default_dtypes_will_do():
    Path("mine.py").write_text(
        "import covey, jax\n"
        "class Loose(covey.Strategy):\n"
        "    widths: list[int] = [1]\n"
        "    def init(self, mean, key):\n"
        "        return super().init(mean, key)._replace(own={'scale': 0.1, 'count': 0})\n"
        "    def member(self, state, i):\n"
        "        noise = jax.random.normal(self.key(state, i), state.mean.shape)\n"
        "        return state.mean + state.own['scale'] * noise\n"
        "    def update(self, state, fitness):\n"
        "        own = {'scale': 0.9 * state.own['scale'], 'count': state.own['count'] + 1}\n"
        "        return state._replace(mean=self.member(state, fitness.argmax()), own=own)\n"
    )
    run = covey.resume(
        train(recipe("Bandit", method="mine.py:Loose"), "run"), {"budget.steps": 30}, progress=False
    )
    assert covey.load(run).act(np.ones(2)) == pytest.approx([0.5], abs=0.05)
    assert covey.maximize(sphere, np.zeros(2), "mine.py:Loose", steps=50).fitness > -1e-4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import covey\n", "import covey, nothing\n", r"No module named 'nothing'\nat .*mine.py, line 8"),
        ("import covey\n", "import covey(\n", r"SyntaxError.*mine.py, line 8"),
        ("class SimpleEs", "class SimplerEs", 'Did you mean "SimplerEs"'),
        ("(covey.Strategy)", "", "SimpleEs is not a method. Name a subclass of covey.Strategy"),
        ("def update", "def updat", "SimpleEs does not define update"),
        ("lr: float", 'lr: "Nothing"', "Reading the settings of SimpleEs raised"),
        ("lr: float = 0.05", "population: int = 1", "a population of 1"),
        ("member_id)\n", "member_id)[:, None]\n", r"member returned the shape \(3, 3\). .* \(3,\)"),
        ("self.lr *", "self.rate *", r"update raised AttributeError.*\nat .*mine.py, line 28, in update"),
        ("self.lr *", "(1 if fitness[0] > 0 else 2) *", r"line 28, in update\nJAX traces it"),
        ("own=step", "own=step.sum()", "update returned the shapes"),
        ("return state._replace(", "state._replace(", "update returned the shapes None"),
        ("return super()", "super()", "init must return a state"),
        ("jnp.zeros_like(mean)", "jnp.zeros(mean.shape, int)", "would be cut off"),
        ("jnp.zeros_like(mean)", "__import__('jax').random.key(0)", "keeps a key"),
    ],
)
def test_a_mistake_in_the_file_is_named(old, new, message):
    with pytest.raises(UsageError, match=message):
        covey.maximize(sphere, np.zeros(3), edited(old, new))


def test_a_mistake_is_found_before_a_run_is_written(tmp_path):
    with pytest.raises(UsageError, match="member returned the shape"):
        train(recipe("Bandit", method=edited("member_id)\n", "member_id)[:, None]\n")), "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UsageError, match=r"method.lr = .fast.: should be a valid number.\nmethod.lr: Step"):
        train(recipe("Bandit", method=f"{EXAMPLE}:SimpleEs"), "run", {"method.lr": "fast"})


def test_a_method_is_told_from_a_task():
    assert user_method.is_method(Reference(str(EXAMPLE), "SimpleEs"))
    assert not user_method.is_method(Reference(str(TOYS), "Bandit"))
