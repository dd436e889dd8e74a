import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

import covey
from covey import catalog, cli, manual
from covey.recipe import loading
from covey.recipe.settings import TABLES
from runs import ROOT, TOYS, command, index, recipe, rows, saved


def test_train_reports_on_stdout_and_what_it_suggests_works(tmp_path):
    done = command(
        "train", f"task.name={TOYS}:Chatty", "budget.steps=2", "method.population=2", "eval.episodes=1"
    )
    (run,) = (tmp_path / "runs").iterdir()
    assert done.returncode == 0
    assert "Before: reward -0.25" in done.stdout
    assert "hello from the environment" in done.stderr
    assert "hello" not in done.stdout
    for line in done.stdout.partition("Next:\n")[2].splitlines():
        assert command(*shlex.split(line)[1:]).returncode == 0
    assert (tmp_path / "policy.onnx").exists()
    assert rows(run)[-1]["step"] == 100


def test_no_resume_is_suggested_once_the_rate_has_fallen_to_zero():
    schedule = 'method.lr_schedule={shape = "linear", final = 0, steps = 2}'
    done = command("train", saved(recipe("Track", 2), Path("mine.toml")), schedule)
    assert "covey export" in done.stdout and "covey resume" not in done.stdout


@pytest.mark.parametrize(("toy", "varies"), [("Track", True), ("Bandit", False)])
def test_another_seed_is_suggested_only_if_it_gives_other_episodes(toy, varies, capsys):
    cli._print_summary(covey.train(recipe(toy, 1), out="run", progress=False))
    assert ("eval.seed=1" in capsys.readouterr().out) == varies


def test_eval_repeats_the_logged_scores(run):
    history = rows(run)
    for flags, step in [((), 6), (("--best",), index(run)["best"]["step"]), (("--step", 0), 0)]:
        row = history[step]
        printed = json.loads(command("eval", run, "--json", *flags).stdout)
        assert sum(printed.pop("rewards")) / 4 == pytest.approx(row["eval/reward"])
        assert printed == {
            "reward": row["eval/reward"],
            "stderr": row["eval/stderr"],
            "episodes": 4,
            "metrics": {"length": row["eval/length"], "failed": 0},
        }
    untrained = json.loads(command("eval", run / "recipe.toml", "--json").stdout)
    assert untrained["reward"] == history[0]["eval/reward"]


def test_eval_keeps_its_result_as_a_run(run):
    result = json.loads(
        command("eval", run, "eval.seed=1", "eval.episodes=9", "--json", "--out", "score").stdout
    )
    assert result["episodes"] == 9
    assert result["reward"] == rows("score")[0]["eval/reward"] != rows(run)[-1]["eval/reward"]
    assert (covey.load("score").weights == covey.load(run).weights).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "No such command"),
        ("train", "task.name is required"),
        ("train hoper-ars", 'Did you mean "hopper-ars"'),
        ("train hopper-ars --seed 1", "No such option"),
        ("train hopper-ars method.sigma=-1", "greater than 0"),
        ("train task.name=gym:HalfCheetah-v1", "HalfCheetah-v5"),
        ("train finished", "covey resume finished"),
        ("resume nowhere", "no run folder at nowhere"),
        ("eval nowhere", "no run folder at nowhere"),
        ("eval finished method.sigma=1", "eval cannot change method.sigma"),
        ("eval finished --best --step 3", "not both"),
        ("eval finished --out finished", "already holds a run"),
        ("eval hopper-ars --best", "this is a recipe"),
        ("export finished", "--out"),
        ("export finished --out .", "is a folder"),
        ("export finished --out finished/run.json", "inside the run"),
        ("show gym:Hoper-v5", 'Did you mean "Hopper-v5"'),
        ("show opens", 'Did you mean "openes"'),
    ],
)
def test_a_mistake_exits_2_with_one_message(run, tmp_path, words, message):
    done = command(*words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: ")
    assert done.stderr.count("error:") == 1
    assert message in done.stderr
    assert os.listdir(tmp_path) == ["finished"]


def test_a_failed_run_exits_1_and_its_text_stays_text():
    done = command("train", saved(recipe("Faulty", fault="raise"), Path("r.toml")))
    assert done.returncode == 1
    assert r"error: The environment raised ValueError: the \x1b[31mgripper jammed" in done.stderr
    assert "\x1b" not in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "words",
    ["--help", "list", "show openes", "train hopper-ars method.sigm=1", "train wordle-lora-es task.hint=9"],
)
def test_help_and_recipe_errors_import_no_framework(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "covey", *words.split()], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "covey.cli" in imported
    assert not imported & {"gymnasium", "jax", "mujoco", "numpy", "torch"}


def test_everything_listed_can_be_shown():
    for name in [
        *catalog.METHODS,
        *loading.shipped(),
        *TABLES,
        *catalog.LANGUAGE_TASKS,
        *(f"gym:{id}" for id in catalog.STOCK_ROBOTS),
    ]:
        assert f"  {name} " in manual.listing()
        assert " = " in manual.show(name)
    assert "model.hidden = [64, 64]" in manual.show("openes")
    assert "in JAX" in manual.show("jax:CartPole-v1") and "MJX" in manual.show("mjx:Hopper-v5")
    assert "method.noise = 0.5" in manual.show(f"{ROOT}/examples/reinforce.py:Reinforce")


@pytest.mark.parametrize(
    "table",
    [
        *TABLES.values(),
        *map(catalog.method_class, catalog.METHODS),
        *map(resolve_name, [*catalog.LANGUAGE_TASKS.values(), catalog.LANGUAGE.model_settings]),
    ],
)
def test_every_setting_has_a_meaning(table):
    assert all(table.meaning(key).endswith(".") for key in table.model_fields)


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import covey, gymnasium\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "print('started')\n"
        "class Mine(CartPoleEnv): pass\n"
        "gymnasium.register('Mine-v0', entry_point='__main__:Mine')\n"
        "run = covey.train({'task': {'name': 'gym:Mine-v0'}, 'budget': {'steps': 1}})\n"
        "print(covey.load(run).act([0, 0, 0, 0]) in (0, 1))\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "started\nTrue\n"
    assert "started" not in done.stderr


def test_a_terminal_that_lacks_a_character_gets_it_spelt_out(run):
    done = command("eval", run, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, r"\xb1" in done.stdout) == (0, True)
