"""A run keeps to the base model that it recorded, and an export replaces nothing that is needed."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch

import covey
import tiny
from covey import UsageError, api
from covey.cluster.transfer import Snapshot
from projects import relocate, unpacked
from runs import rows, train

QUESTIONS = ["abc", "what?", "1+2"]


def export(run, out, step=None, merge=True):
    covey.export(Path(run), Path(out), step=step, merge=merge)
    return Path(out).resolve()


def replies(run):
    return covey.load(run).generate(QUESTIONS, max_tokens=20)


def as_stored_by_format_1(project):
    """Its checkpoints and the listings of its exports held no hashes."""
    for file in project.rglob("model.json"):
        saved = json.loads(file.read_text())
        file.write_text(json.dumps({key: x for key, x in saved.items() if not key.endswith("hashes")}))
    relocate(project, "", "")
    for listing in project.rglob(".covey-export"):
        listing.with_name(".covey-in-use").unlink(missing_ok=True)
        listing.write_text("".join(f"{name}\n" for name in os.listdir(listing.parent)))


@pytest.fixture(scope="module")
def a(llama, tmp_path_factory):
    changes = {"checkpoint.keep_every": 1, "method.temperature": 2, "method.lr": 0.3}
    return train(tiny.recipe(llama, steps=1), tmp_path_factory.mktemp("a"), changes)


@pytest.mark.parametrize("format_1", [False, True])
def test_a_run_survives_an_export_over_its_base_model(a, tmp_path, format_1, caplog):
    b = train(tiny.recipe(export(a, "model", step=0), steps=1), "b")
    before = replies(b)
    if format_1:
        as_stored_by_format_1(tmp_path)
    export(a, "model")
    assert replies(train(tiny.recipe(tmp_path / "model", steps=0), "new")) == replies(a) != before
    assert replies(b) == before
    assert replies(train(tiny.recipe(export(b, "adapter", merge=False), steps=0), "c")) == before
    assert rows(covey.resume(b, {"budget.steps": 2}, progress=False))[-1]["step"] == 2
    assert "changed" not in caplog.text
    after = replies(b)
    shutil.rmtree("model")
    shutil.move("model.earlier-1", "model")
    assert replies(b) == after


def test_every_command_refuses_a_base_model_that_has_changed(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    run = train(tiny.recipe(base, steps=0), "run")
    held, adapter = covey.load(run), export(run, "adapter", merge=False)
    (base / "scores.json").write_text("{}")
    covey.load(run)
    snapshot = Snapshot.of(held, {})
    model = tiny.reference(llama)
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(base)
    for command in (
        lambda: covey.load(run),
        lambda: held.generate("a"),
        lambda: export(run, "out", merge=False),
        lambda: covey.evaluate(run),
        lambda: api.watch(run, {"eval.seed": 1}, False, None, None, 1),
        lambda: covey.resume(run, {"budget.steps": 1}, progress=False),
        lambda: train(tiny.recipe("") | {"model": {"init": str(run)}}, "next"),
        lambda: train(tiny.recipe(adapter), "next"),
        snapshot.model,
    ):
        with pytest.raises(UsageError, match=r"base holds another: model\.safetensors has changed"):
            command()


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_loaded_model_is_not_changed_by_a_copy_over_its_files(llama, tmp_path, quantize):
    run = train(tiny.recipe(llama, steps=0), "first", {"model.quantize": quantize})
    file = export(run, "base") / "model.safetensors"
    model = covey.load(train(tiny.recipe(file.parent, steps=0), "run"))
    before = model.generate(QUESTIONS)
    file.write_bytes(bytes(file.stat().st_size))  # in place, as cp does
    assert model.generate(QUESTIONS) == before


@pytest.mark.parametrize(
    ("name", "change"), [("chat_template.jinja", "has changed"), ("added_tokens.json", "is new")]
)
def test_a_stored_run_refuses_a_changed_base_model(tmp_path, name, change):
    project = unpacked(tmp_path)
    (project / "model" / name).write_text("{}")
    with pytest.raises(UsageError, match=f"{name} {change}"):
        covey.load(project / "lora-es")


def test_a_run_keeps_the_tokenizer_of_the_adapter_that_it_started_from(a, llama):
    run = train(tiny.recipe(export(a, "adapter", merge=False), steps=0), "run")
    before = replies(run)
    export(train(tiny.recipe(llama, steps=0), "other", {"task.system": "hi"}), "adapter", merge=False)
    assert replies(run) == before
    Path("adapter.earlier-1/chat_template.jinja").write_text("a")
    with pytest.raises(UsageError, match=r"chat_template\.jinja has changed"):
        covey.load(run)


def test_the_base_model_of_an_exported_adapter_is_not_replaced(a):
    export(train(tiny.recipe(export(a, "model", step=0), steps=0), "b"), "adapter", merge=False)
    export(a, "model", step=0)  # the same files
    with pytest.raises(UsageError, match="base model of the adapter in"):
        export(a, "model")
    assert sorted(os.listdir()) == ["adapter", "b", "model"]


def test_a_moved_project_uses_its_own_base_model(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "old/base")
    before = replies(train(tiny.recipe(base, steps=0), "old/run"))
    shutil.move("old", "new")
    assert replies("new/run") == before


@pytest.mark.parametrize("format_1", [False, True])
def test_an_edited_export_is_not_replaced(a, tmp_path, format_1):
    template = export(a, "out") / "chat_template.jinja"
    if format_1:
        as_stored_by_format_1(tmp_path)
    template.write_text("mine")
    os.utime(template, (0, template.stat().st_mtime + 1))
    with pytest.raises(UsageError, match="has changed since it was exported"):
        export(a, "out", step=0)
    assert template.read_text() == "mine"


def test_an_export_to_the_working_directory_keeps_that_folder(a):
    export(a, ".", merge=False)
    Path(".DS_Store").write_text("from a look at the folder in Finder")
    export(a, ".")
    assert Path("config.json").is_file() and not Path("adapter_config.json").exists()


def test_nothing_is_exported_among_another_runs_checkpoints(a):
    other = shutil.copytree(a, Path("other"))
    with pytest.raises(UsageError, match="inside"):
        covey.load(a).export(other / "checkpoints/step-000002", False)


@pytest.mark.parametrize("left_out", ["generation_config.json", "token*"])
def test_a_cached_adapter_loads_offline(a, llama, tmp_path, monkeypatch, left_out):
    adapter = export(a, "exported", merge=False)
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "someone/base"
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for name, folder, ignored in (("base", llama, "generation_*"), ("adapter", adapter, left_out)):
        cached = tmp_path / f"cache/models--someone--{name}"
        shutil.copytree(folder, cached / "snapshots" / ("1" * 40), ignore=shutil.ignore_patterns(ignored))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("1" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    run = train(tiny.recipe("someone/adapter", steps=0), "run")
    assert replies(run) == replies(a)
    export(run, "out", merge=False)
    (cached / "snapshots" / ("1" * 40) / "adapter_model.safetensors").unlink()
    with pytest.raises(UsageError, match="not in the local cache"):
        train(tiny.recipe("someone/adapter", steps=0), "again")
