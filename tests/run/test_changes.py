"""A reward that is edited, and a project that is copied: no score of one reward stands for another."""

import json
import shutil
from pathlib import Path

import pytest

import covey
from covey.reports import output, runs
from covey.reports.groups import compare
from covey.reports.rewards import differences, reward_of
from covey.run.folder import Best, EvalConditions, RunFolder
from covey.run.loop import Loop, _beyond_chance
from covey.run.places import Places, first_place
from covey.run.provenance import Dependencies
from runs import command, index, recipe, rows, saved, train

ENVIRONMENT = """
import json, os, gymnasium, numpy as np

class Paid(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, extra=0, weights="weights.json", separator=None):
        with open(weights) as file:
            self.bonus = BONUS + extra + json.load(file)["bonus"] + float(os.environ.get("PAID", 0))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.bonus - float(action[0] - 0.5) ** 2, True, False, {}

BONUS = 100
"""


@pytest.fixture(scope="module")
def _project(tmp_path_factory):
    project = tmp_path_factory.mktemp("changes")
    (project / "env.py").write_text(ENVIRONMENT)
    (project / "weights.json").write_text('{"bonus": 0}')
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        train(saved(recipe("env.py:Paid"), Path("recipe.toml")), "runs/first")
    return project


@pytest.fixture
def project(_project, tmp_path, monkeypatch):
    """A copy of a project, whose run was trained with a bonus of 100. The original is still there."""
    monkeypatch.chdir(shutil.copytree(_project, tmp_path / "copy"))
    return Path.cwd()


def remove_bonus(how="code"):
    if how == "code":
        Path("env.py").write_text(ENVIRONMENT.replace("BONUS = 100", "BONUS = 0"))
    else:
        Path("weights.json").write_text('{"bonus": -100}')


def score(run, **choice):
    return covey.evaluate(run, best=choice.get("best", False), step=choice.get("step")).reward


@pytest.mark.parametrize("how", ["code", "variable"])
def test_after_a_change_of_reward_the_best_and_the_first_are_scored_again(project, monkeypatch, how):
    monkeypatch.setenv("PAID", "-100") if how == "variable" else remove_bonus()
    printed = command("resume", "runs/first", "budget.steps=6").stdout
    assert -1 < index("runs/first")["best"]["reward"] == score("runs/first", best=True) <= 0
    assert "Before: reward -0.25 " in printed


def test_a_finished_run_prints_no_score_of_the_old_reward(project):
    remove_bonus()
    printed = command("resume", "runs/first").stdout
    assert "have changed since it was scored" in printed and "reward" not in printed


def test_a_reward_budget_is_not_met_by_a_score_on_the_old_reward(project):
    remove_bonus()
    covey.resume("runs/first", {"budget.reward": 50, "budget.steps": 6}, progress=False)
    assert rows("runs/first")[-1]["step"] == 6


@pytest.mark.parametrize("how", ["code", "data"])
def test_runs_on_different_rewards_are_ranked_apart(project, how):
    shutil.copytree("runs/first", "runs/continued")
    remove_bonus(how)
    covey.resume("runs/continued", {"budget.steps": 6}, progress=False)
    train("recipe.toml", "runs/second", {"seed": 1, "budget.steps": 6})
    new, old = compare(runs.read([Path("runs")]))
    assert [[run.name for run in group.runs] for group in old.groups] == [["first"]]
    (group,) = new.groups
    assert [run.name for run in group.runs] == ["continued", "second"]
    assert group.mean("eval/reward", before=True) == -0.25
    assert max(group.runs[0].series("eval/reward", "step")[1]) <= 0
    (warning,) = output.write([Path("runs")], Path("report.html"))
    assert ("env.py" if how == "code" else "weights.json") in warning
    assert "clearly ahead" not in Path("report.html").read_text()


def test_a_run_whose_reward_changed_outside_its_files_is_ranked_apart(project, monkeypatch):
    shutil.copytree("runs/first", "runs/continued")
    monkeypatch.setenv("PAID", "50")
    covey.resume("runs/continued", {"budget.steps": 6}, progress=False)
    covey.resume("runs/continued", {"budget.steps": 8}, progress=False)
    new, old = compare(runs.read([Path("runs")]))
    assert (new.variant, old.variant) == ({"scoring": "that of continued after step 4"}, {"scoring": "unset"})
    assert [row["step"] for row in new.groups[0].runs[0].evaluations] == [6, 8]


def stopped_in_next_evaluation(monkeypatch, run, steps):
    def interrupted(loop):
        if "eval/reward" not in loop.row:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_record", interrupted)
        covey.resume(run, {"budget.steps": steps}, progress=False)


def test_a_last_evaluation_that_was_made_up_after_an_edit_is_on_the_new_reward(project, monkeypatch):
    shutil.copytree("runs/first", "runs/continued")
    stopped_in_next_evaluation(monkeypatch, "runs/continued", 5)
    remove_bonus()
    covey.resume("runs/continued", progress=False)
    new, old = compare(runs.read([Path("runs")]))
    assert new.groups[0].score.mean <= 0 < old.groups[0].score.mean


def test_before_and_after_are_of_one_reward_in_a_run_that_stopped_just_after_an_edit(project, monkeypatch):
    remove_bonus()
    stopped_in_next_evaluation(monkeypatch, "runs/first", 6)
    (run,) = runs.read([Path("runs/first")])
    assert run.baseline["eval/reward"] == 99.75 and run.evaluations[-1]["eval/reward"] > 99


@pytest.mark.parametrize(("reward", "beyond"), [(103, False), (110, True), (None, False)])
def test_a_score_that_moves_within_its_noise_shows_no_other_reward(reward, beyond):
    score = Best(step=0, reward=100, failed=0, eval=EvalConditions(seed=0, episodes=32, temperature=0))
    assert _beyond_chance(score, {"eval/reward": reward, "eval/stderr": 1.0}) == beyond


def test_the_version_of_a_verifiers_environment_is_part_of_its_reward():
    def reward(**versions):
        dependencies = Dependencies(versions=versions, hardware={}, files={})
        return reward_of({"task.name": "verifiers:owner/my-game"}, dependencies)

    assert differences([reward(my_game="1", torch="1"), reward(my_game="2", torch="2")]) == ["my_game"]


def test_an_edit_that_changes_no_score_keeps_the_runs_history(project):
    Path("env.py").write_text(ENVIRONMENT + "# A comment.\n")
    covey.resume("runs/first", {"budget.steps": 6}, progress=False)
    (run,) = runs.read([Path("runs/first")])
    assert [row["step"] for row in run.evaluations] == [0, 2, 4, 6]
    assert not run.findings


def test_a_best_model_from_before_an_edit_is_loaded_with_a_note(project, caplog):
    covey.load("runs/first", best=True)
    assert not caplog.messages
    remove_bonus()
    covey.load("runs/first", best=True)
    assert f"{project / 'env.py'} changed" in caplog.text


@pytest.mark.parametrize("recorded", [True, False])
def test_a_copied_project_uses_its_own_files(project, _project, monkeypatch, recorded):
    if not recorded:  # as in format 1
        record = json.loads(Path("runs/first/run.json").read_text())
        Path("runs/first/run.json").write_text(json.dumps(record | {"places": []}))
    remove_bonus("data")
    remove_bonus("code")
    assert -101 < score("runs/first") <= -100
    train("recipe.toml", "runs/first", {"budget.steps": 5})
    monkeypatch.chdir("..")
    covey.resume("copy/runs/first", {"budget.steps": 6, "task.name": "copy/env.py:Paid"}, progress=False)
    assert all(row["train/reward"] < -100 for row in rows("copy/runs/first")[5:])
    assert RunFolder(_project / "runs/first").tables()["task"]["name"] == f"{_project}/env.py:Paid"


def test_the_saved_recipe_of_a_copied_run_names_the_copys_files(project):
    remove_bonus()
    assert score("runs/first/recipe.toml") == -0.25
    train("runs/first/recipe.toml", "runs/again", {"budget.steps": 0})
    assert rows("runs/again")[0]["eval/reward"] == -0.25


def test_a_file_that_a_tasks_argument_names_is_the_copys_too(project, tmp_path):
    arguments = {"weights": str(project / "weights.json"), "separator": "/"}
    train("recipe.toml", "runs/named", {"task.args": arguments, "budget.steps": 0})
    copy = shutil.copytree(project, tmp_path / "deeper/copy")
    (copy / "weights.json").write_text('{"bonus": -100}')
    assert score(copy / "runs/named") == -0.25
    assert RunFolder(copy / "runs/named").tables()["task"]["args"]["separator"] == "/"


def test_a_copied_run_may_be_given_a_copy_of_its_task_that_lies_elsewhere(project):
    remove_bonus()
    Path("tasks").mkdir()
    Path("env.py").rename("tasks/env.py")
    covey.resume("runs/first", {"task.name": "tasks/env.py:Paid", "budget.steps": 5}, progress=False)
    assert rows("runs/first")[-1]["eval/reward"] <= 0
    assert str(project / "tasks/env.py") in RunFolder("runs/first").provenance().latest.files
    Path("env.py").write_text(ENVIRONMENT)
    with pytest.raises(covey.UsageError, match="another recipe"):  # it has now trained where it lies
        covey.resume("runs/first", {"task.name": "env.py:Paid"})


@pytest.mark.parametrize("symlinks", [False, True])
def test_a_project_whose_runs_are_on_another_disk_can_be_copied(project, tmp_path, symlinks):
    (disk := tmp_path / "scratch/of/mine").mkdir(parents=True)
    Path("linked").symlink_to(disk)
    train("recipe.toml", "linked/run", {"budget.steps": 0})
    copy = shutil.copytree(project, tmp_path / "second", symlinks=symlinks)
    for run, owner in [(copy / "linked/run", copy), ("linked/run", project), (disk / "run", project)]:
        assert RunFolder(run).tables()["task"]["name"] == f"{owner}/env.py:Paid"
        assert RunFolder(run).directory() == owner


def test_no_run_is_written_among_the_checkpoints_of_another(project):
    with pytest.raises(covey.UsageError, match="would be lost"):
        train("recipe.toml", "runs/first/checkpoints/step-000009")


@pytest.mark.parametrize("place", ["elsewhere/run", "runs/old/run"])
def test_a_run_that_has_moved_alone_keeps_its_project(_project, tmp_path, place):
    run = RunFolder(shutil.copytree(_project / "runs/first", tmp_path / place))
    assert (run.tables()["task"]["name"], run.directory()) == (f"{_project}/env.py:Paid", _project)


def test_a_copy_of_a_copy_finds_what_was_recorded_in_either(tmp_path):
    (tmp_path / "third").mkdir()
    (tmp_path / "third/net.py").touch()
    places = Places(tmp_path / "third/runs/a", ["/home/first/runs/a", "/data/deep/second/runs/a"])
    for project in ("/home/first", "/data/deep/second"):
        assert places.find(f"mjx:{project}/net.py:Net") == f"mjx:{tmp_path}/third/net.py:Net"
        assert places.find(f"{project}/other.py:Net") == f"{project}/other.py:Net"
    assert places.find("gym:CartPole-v1") == "gym:CartPole-v1"


def test_the_place_of_a_format_1_run_is_worked_out_from_its_files(tmp_path):
    for file in ("one/env.py", "one/runs/env.py", "two/env.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    files = [str(tmp_path / "one/env.py")]
    for started in (tmp_path, tmp_path / "one"):
        for project in ("one", "two"):
            place = first_place(tmp_path / project / "runs/a", str(started), files)
            assert place == str(tmp_path / "one/runs/a")
