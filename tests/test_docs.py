"""The manual's commands, recipes, code and links."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer.main
from plotly.offline import get_plotlyjs

import covey
import tiny
from covey import api, cli
from covey.recipe import loading
from covey.recipe.validation import validate
from covey.sweeps.plan import plan
from runs import ROOT, recipe, rows, train

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # PEFT asks the hub about any relative path


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)


def links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def commands(block):
    for line in block.replace("\\\n", "").replace("$head", "head").splitlines():
        if (words := shlex.split(line, comments=True))[:1] == ["covey"]:
            yield words[1:]


def test_there_is_something_to_check():
    """The tests below would pass with nothing to check, as when a pattern has stopped matching."""
    assert {"train", "eval", "export", "sweep", "report"} <= {
        words[0] for page in PAGES for block in blocks(page, "sh") for words in commands(block)
    }
    assert any(blocks(page, "toml") for page in PAGES)
    assert any(anchor for page in PAGES for _, anchor in links(page))


@every_page
def test_its_commands_are_understood(page):
    Path("examples").symlink_to(ROOT / "examples")
    for file, block in re.findall(r"Save .* as `(.+?)`.*\s+```toml\n((?s:.*?))^```", page.read_text(), re.M):
        Path(file).write_text(block)
    for name, *words in (words for block in blocks(page, "sh") for words in commands(block)):
        given = typer.main.get_command(cli.app).commands[name].make_context(name, words).params
        first, *rest = given.get("words") or [""]
        if name == "sweep":
            assert plan(given["words"], given["zipped"]).runs
        elif name == "train" or (name == "eval" and not first.startswith("runs/")):
            source, settings = (first, rest) if loading.is_source(first) else ({}, [first, *rest])
            validate(loading.override(loading.read(source), loading.parse_overrides(settings)))


@every_page
def test_its_recipes_are_valid(page):
    for block in blocks(page, "toml"):
        language = "joint" in block or "vllm" in block
        rest = {"task.name": "concision", "model.name": MODEL} if language else {"task.name": "gym:Hopper-v5"}
        validate(loading.override(loading.read(rest), tomllib.loads(block)))


@every_page
def test_its_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_is_current():
    written = runpy.run_path(ROOT / "docs/reference.py")["page"]()
    assert written == (ROOT / "docs/reference.md").read_text(), "run `make docs`"


def follow(title, changes=(), page="getting-started.md"):
    """Do what a section of a page says, or the whole page. It returns the names that its code leaves."""
    text = (ROOT / "docs" / page).read_text()
    text = text.partition(f"## {title}")[2].partition("\n## ")[0] if title else text
    for old, new in dict(changes).items():
        assert old in text
        text = text.replace(old, str(new))
    names = {}
    for prose, language, block in re.findall(r"(.*?)^```(\w+)\n(.*?)^```", text, re.S | re.M):
        if saved := re.search(r"Save .* as `(.+?)`", prose):
            Path(saved[1]).write_text(block)
        elif language == "python":
            exec(block, names)
        else:
            for words in commands(block):
                assert not cli.app(words, standalone_mode=False)
    return names


@pytest.mark.slow
def test_getting_started_with_a_policy():
    follow("Train a policy", {"budget.minutes=1": "budget.steps=1"})
    assert Path("hopper.gif").read_bytes().startswith(b"GIF")


def test_getting_started_with_an_environment():
    (action,) = follow("Your own environment")["actions"]
    assert action[0] < -0.3 and action[1] > 0.3  # toward the origin


@pytest.mark.slow
def test_getting_started_with_a_comparison():
    follow("ES against RL")
    assert len(list(Path("runs/both").glob("*/run.json"))) == 6
    assert "ppo" in Path("report.html").read_text().replace(get_plotlyjs(), "")


def test_getting_started_with_data(llama):
    names = follow("Your own data", {MODEL: llama, "budget.minutes=5": "budget.steps=1"})
    assert any(weight.any() for name, weight in names["model"].named_parameters() if "lora_B" in name)


def test_the_guide_from_a_labelled_file_to_an_adapter(llama):
    Path("examples").symlink_to(ROOT / "examples")
    names = follow(None, {MODEL: llama, "budget.minutes=3": "budget.steps=1"}, "own-labels.md")
    assert names["team"] in ("delivery", "billing", "account")
    assert Path("adapter/adapter_config.json").is_file()


def test_the_python_api():
    exec(blocks("python.md", "python")[0], names := {})
    assert (rows("runs/cartpole")[-1]["step"], names["action"] in (0, 1)) == (4, True)


def test_a_task_as_a_gymnasium_environment(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(*blocks("tasks.md", "python"), names := {})
    assert names["reward"] == pytest.approx(sum(names["info"]["parts"].values()))


def test_a_network_of_your_own_and_its_export():
    _, network, onnx = blocks("policies.md", "python")  # test_atari.py runs the first
    Path("net.py").write_text(network)
    run = train(recipe("gym:Hopper-v5", steps=1), "run", {"model.network": "net.py:Net"})
    covey.export(run, Path("policy.onnx"))
    exec(onnx, names := {})
    np.testing.assert_allclose(names["actions"][0], api.load(run).act(names["observation"]), atol=1e-5)


def test_loading_a_language_model(llama):
    run = train(tiny.recipe(llama, steps=1), "runs/brief")
    covey.export(run, Path("adapter"))
    exec("\n".join(blocks("language-models.md", "python")), names := {})
    assert names["model"].peft_config and isinstance(names["reply"], str)
