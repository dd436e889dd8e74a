"""Callbacks, the spacing of evaluations, and the commands as functions."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import covey
from covey import RunError, UsageError
from covey.recipe import loading
from covey.recipe.validation import validate
from runs import ROOT, command, index, played, recipe, timeless, train


def evaluated(run):
    return [row["step"] for row in covey.metrics(run) if "eval/reward" in row]


def test_a_callback_sees_every_row_and_can_stop_the_run_or_fail_without_loss():
    seen, tables = [], recipe("Track", steps=8) | {"eval": {"every": 4, "episodes": 4}}

    def stopping(row):
        seen.append(dict(row))
        row.clear()
        return np.int64(len(seen)) == 4 or len(seen)  # a number is no reason to stop

    run = covey.train(tables, out="run", progress=False, callback=stopping)
    assert seen[:3] == covey.metrics(run)[:3] and evaluated(run) == [0, 3] and index(run)["row"]["step"] == 3

    def failing(row):
        if row["step"] == 5:
            raise FileNotFoundError("my log")

    with pytest.raises(FileNotFoundError, match="Step 5 is saved"):
        covey.resume(run, progress=False, callback=failing)
    assert index(run)["row"]["step"] == 5
    assert timeless(covey.resume(run, progress=False))[4:] == timeless(train(tables, "whole"))[4:]
    with pytest.raises(UsageError, match="Give a function"):
        covey.train(tables, callback=[print])


@pytest.mark.slow
def test_a_seed_that_its_callback_stopped_counts_in_a_report():
    tables = recipe("Track", steps=3)
    early = covey.train(tables, {"seed": 1}, progress=False, callback=lambda row: row["step"] == 1)
    runs = [early, train(tables, "whole")]
    with covey.report(runs, "table.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["mean"]) == pytest.approx(np.mean([covey.metrics(x)[-1]["eval/reward"] for x in runs]))


def test_evaluations_are_spaced_by_samples_through_a_resume():
    tables = recipe("Track", steps=8)
    tables["task"] = {"name": "gym:Pendulum-v1", "args": {"max_episode_steps": 5}}
    spacing = 100  # a step has 8 episodes of 5 samples
    with pytest.raises(ZeroDivisionError):
        covey.train(
            tables,
            {"eval.samples": spacing},
            out="run",
            progress=False,
            callback=lambda x: 1 / (x["step"] - 4),
        )
    assert evaluated(covey.resume("run", progress=False)) == [0, 3, 5, 8]


def test_a_spacing_replaces_the_methods_own():
    settings = validate(
        loading.read({"task.name": "gym:CartPole-v1", "budget.reward": 9, "eval.minutes": 1})
    ).eval
    assert (settings.every, settings.minutes) == (0, 1)


@pytest.mark.slow
def test_evaluations_are_spaced_by_minutes():
    run = train(recipe("Track", steps=300), "run", {"eval.minutes": 0.002})
    rows = covey.metrics(run)
    periods = [row["seconds"] // 0.12 for row in rows]
    assert evaluated(run) == sorted({0, 300, *(n for n in range(1, 301) if periods[n] > periods[n - 1])})


@pytest.mark.slow
def test_each_episodes_reward_is_that_of_playing_it():
    run = train(recipe("gym:CartPole-v1", steps=1), "run")
    env, policy = covey.make(run), covey.load(run)
    expected = [played(policy, env, seed) for seed in range(4)]
    assert covey.evaluate(run).rewards == covey.evaluate(run, out="kept").rewards == expected
    assert json.loads(command("eval", run, "--json").stdout)["rewards"] == expected


@pytest.mark.slow
def test_a_sweep_names_its_runs_as_the_command_does_and_finishes_the_others_after_a_failure():
    def flaky(fails):
        assert not fails
        return covey.make("gym:CartPole-v1")

    tables = recipe("Track", steps=1) | {"task": {"name": flaky}}
    with pytest.raises(RunError, match=r"1 of 2 runs failed.*AssertionError"):
        covey.sweep(tables, {"task.args.fails": [True, False]}, out="flaky", progress=False)
    assert len(covey.metrics("flaky/task.args.fails=false")) == 2
    values = {"method.sigma": np.array([0.1, 0.2]), "seed": range(2), "model.hidden": [[3]]}
    runs = covey.sweep(recipe("Track", steps=1), values, out="sweep", zip=True, progress=False)
    assert [run.name for run in runs] == ["sigma=0.1,seed=0", "sigma=0.2,seed=1"]
    assert covey.load(runs[0]).architecture.hidden == (3,)


@pytest.mark.slow
def test_the_guide_runs_and_optuna_prunes_a_trial():
    code = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/python.md").read_text(), re.S | re.M)
    exec("\n".join(code), names := {"__name__": "__main__"})
    pruned = [trial for trial in names["study"].trials if trial.state.name == "PRUNED"]
    assert pruned and covey.metrics(f"runs/trial-{pruned[0].number}")[-1]["samples"] < 200_000


@pytest.mark.slow
def test_the_example_notebook_learns_and_shows_its_progress_in_one_output():
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    (shown,) = next(cell.outputs for cell in notebook.cells if "covey.train(" in cell.source)
    assert "<progress" in shown.data["text/html"] and "<polyline" in shown.data["text/html"]
    (run,) = Path("runs").glob("boat-*")
    first, *_, last = covey.metrics(run)
    assert first["eval/reward"] < -20 and last["eval/reward"] > -5 and last["samples"] < 200_000
