"""Run folders of every format open whole. Never write these again: a new format gets a folder of its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from plotly.offline import get_plotlyjs
from safetensors.numpy import load_file

import covey
from covey import catalog
from covey.recipe.validation import validate
from covey.reports import output
from covey.run import checkpoint
from covey.run.assembly import assembled
from covey.run.folder import RunFolder
from covey.sweeps import runner
from covey.sweeps.plan import plan
from covey.system import files
from projects import FAMILIES, FORMAT_1, FORMAT_2, LATER_FORMATS, OTHER_METHODS
from runs import rows, slow

# What the release that wrote these runs gave for the step after their last.
NEXT_STEPS = {
    name: step
    for folder in (FORMAT_1, FORMAT_2)
    for name, step in json.loads((folder / "next-steps.json").read_text()).items()
}
WITHOUT_SPECIAL_TOKENS = """
def early(completions, early=early, **columns):
    import re
    return early([re.sub("<(bos|eos|end|user|assistant|system)>", "", text) for text in completions])
"""


def movement(before, after):
    """Two numbers for the change between two saved models: its length, and its part in a fixed direction."""
    old, new = (
        {key: x for file in folder.glob("*model.safetensors") for key, x in load_file(file).items()}
        for folder in (before, after)
    )
    trained = sorted(key for key in old if "weight" in key)
    change = np.concatenate([np.subtract(new[key], old[key], dtype=float).ravel() for key in trained])
    return [np.linalg.norm(change), change @ np.cos(np.arange(change.size))]


@pytest.mark.parametrize("family", [*FAMILIES, *LATER_FORMATS, *map(slow, OTHER_METHODS)])
def test_a_run_keeps_its_state_its_score_and_its_next_step(project, family):
    if family not in LATER_FORMATS:
        # 0.1.0 dropped special tokens before grading, a fault that would change these numbers.
        with open(project / "mine.py", "a") as file:
            file.write(WITHOUT_SPECIAL_TOKENS)
    run = RunFolder(project / family)
    state = checkpoint.load_state(run.choose())
    with assembled(run.recipe(), project, covey.load(run.path), dict(state)) as (task, trainer):
        blocks = {key: x for arrays in trainer.blocks().values() for key, x in arrays().items()}
        saved_again = trainer.state() | blocks  # it may have more than the release stored
        np.testing.assert_equal({key: saved_again[key] for key in state}, state)
        for row in rows(run.path)[::2]:
            score = task.evaluate(covey.load(run.path, step=row["step"]))
            assert score.reward == pytest.approx(row["eval/reward"], rel=1e-4)

        row = trainer.step()
        row |= task.evaluate(trainer.model()).row()
        Path("next").mkdir()
        trainer.model().save(Path("next"))
    # The tolerances are for the rounding of another CPU.
    logged, moved = NEXT_STEPS[family]["row"], NEXT_STEPS[family]["movement"]
    assert {key: row[key] for key in logged} == pytest.approx(logged, rel=1e-3, abs=1e-6)
    assert movement(run.choose(), Path("next")) == pytest.approx(moved, abs=0.01 * moved[0])

    covey.export(run.path, Path("exported"), best=True)
    assert Path("exported").exists()


@pytest.mark.parametrize("family", [*FAMILIES, *map(slow, OTHER_METHODS + LATER_FORMATS)])
def test_a_run_goes_on(project, family):
    before = rows(project / family)
    *kept, new = rows(covey.resume(project / family, {"budget.steps": 3}, progress=False))
    assert kept == before
    assert new["samples"] > before[-1]["samples"]


def test_a_language_run_goes_on_where_its_data_and_reward_have_moved(project):
    for name in ("rows.csv", "mine.py"):
        shutil.move(project / name, name)
    places = {"task.train": "rows.csv", "task.reward": "mine.py:early", "budget.steps": 3}
    assert rows(covey.resume(project / "lora-es", places, progress=False))[-1]["step"] == 3


def test_the_command_that_began_a_run_continues_it_though_a_default_has_changed(project):
    run = RunFolder(project / "sac")
    tables = run.tables() | {"model": {"hidden": [8]}}
    assert validate(tables).model != run.recipe().model
    with pytest.raises(covey.UsageError, match=r"its model\.normalize is false, not true"):
        covey.train(tables, {"model.normalize": True}, out=run.path)
    before = run.recipe().model
    covey.train(tables, {"budget.steps": 3}, out=run.path, progress=False)
    assert (rows(run.path)[-1]["step"], run.recipe().model) == (3, before)

    Path("sac.toml").write_text(tomli_w.dumps(tables))
    again = plan(["sac.toml"], zipped=False)
    shutil.copytree(run.path, Path("sweep", *again.runs))
    files.write_record(Path("sweep", runner.OUTLINE), again.outline)
    assert runner.run(again, Path("sweep"), jobs=1) == {}


def test_the_command_that_began_a_run_with_no_method_continues_it_with_ars():
    tables = {"task": {"name": "gym:CartPole-v1"}, "eval": {"episodes": 2}, "compute": {"workers": 1}}
    run = RunFolder(covey.train(tables, {"method.name": "ars", "budget.steps": 1}, progress=False))
    with pytest.raises(covey.UsageError, match="auto-es"):
        covey.train(tables, {"budget.steps": 2}, out=run.path)
    record = json.loads(run.provenance_file.read_text())
    record["versions"]["covey"] = "0.3.0"
    run.provenance_file.write_text(json.dumps(record))
    covey.train(tables, {"budget.steps": 2}, out=run.path, progress=False)
    assert (rows(run.path)[-1]["step"], run.recipe().method.name) == (2, "ars")


def test_the_command_that_began_a_language_run_keeps_its_plain_noise(project):
    run = RunFolder(project / "lora-es")
    run.recipe_file.write_text(run.recipe_file.read_text().replace("steps = 200", "steps = 60"))
    before, tables = run.recipe().method, run.tables() | {"method": {"name": "lora-es"}}
    assert validate(tables).method.is_relative and not (before.is_relative or before.early_stop)
    # The command names only the schedule's shape, since its length came from the shipped recipe.
    changes = {"budget.steps": 3, "method.lr_schedule": before.lr_schedule.shape}
    covey.train(tables, changes, out=run.path, progress=False)
    assert (rows(run.path)[-1]["step"], run.recipe().method) == (3, before)


def test_every_method_has_a_run(project):
    kept = [RunFolder(project / name).methods().values() for name in FAMILIES + OTHER_METHODS + LATER_FORMATS]
    assert not catalog.METHODS.keys() - {name for names in kept for name in names}


def test_every_run_is_reported(project):
    output.write([project], Path("report.html"))
    text = Path("report.html").read_text().replace(get_plotlyjs(), "")
    assert all(
        RunFolder(project / family).tables()["method"]["name"].split(":")[-1] in text for family in FAMILIES
    )


def test_a_sweep_is_known_to_be_done(project):
    before = {path: path.stat().st_mtime_ns for path in (project / "sweep").rglob("*")}
    again = plan([str(project / "es/recipe.toml"), "seed=1,2", "budget.steps=1"], zipped=False)
    assert runner.run(again, project / "sweep", jobs=1) == {}
    assert {path: path.stat().st_mtime_ns for path in (project / "sweep").rglob("*")} == before
