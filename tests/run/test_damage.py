"""Folders that are missing, foreign or damaged get a message, and are left as they were found."""

import json
import shutil
from pathlib import Path

import pytest

import covey
from covey import UsageError
from covey.run.provenance import FORMAT
from runs import recipe, train

LATEST = "checkpoints/step-000006"
FILES = ["run.json", "recipe.toml", "metrics.jsonl", "checkpoints/index.json"]
FILES += [
    f"{LATEST}/{name}" for name in ("checkpoint.json", "model.json", "model.safetensors", "state.safetensors")
]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:30])])
def test_a_missing_or_cut_file_is_named(run, name, harm):
    harm(run / name)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for steps in (6, 9):
        with pytest.raises(UsageError, match=f"damaged: .*{name}"):
            covey.resume(run, {"budget.steps": steps})
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_one_flipped_bit_is_found_and_other_checkpoints_still_open(run):
    path = run / LATEST / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(UsageError, match="has changed since it was saved"):
        covey.load(run)
    assert covey.load(run, step=3).moments.seen > 0


def test_lost_checkpoints_do_not_restart_the_run_over_its_metrics(run):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UsageError, match="damaged"):
        train(recipe("Track"), run)


def test_a_newer_format_asks_for_an_upgrade(run):
    (run / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(UsageError, match="Upgrade Covey"):
        covey.load(run)


def test_a_folder_of_other_files_is_neither_read_nor_written(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UsageError, match="is not a run folder"):
        covey.load(tmp_path)
    with pytest.raises(UsageError, match="holds files that are not a run's"):
        train(recipe("Track"), tmp_path)
    with pytest.raises(UsageError, match="Not a directory"):
        train(recipe("Track"), tmp_path / "thesis.tex")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_step_that_was_not_kept_lists_those_that_were(run):
    with pytest.raises(UsageError, match=r"no checkpoint of step 5, only of 0, .*3, .*6"):
        covey.load(run, step=5)
