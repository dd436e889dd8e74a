import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey import UsageError
from covey.sweeps.plan import plan, split
from runs import COVEY, ROOT, assert_same_state, command, index, recipe, rows, saved, train, wait_for

VALUES = ["0.1", "it's", "[1, 2]", "[[1,2],[3]]", "{a = 1, b = [2, 3]}", '"a,b"', "'[,'", r'"\",]"']


@given(st.lists(st.sampled_from(VALUES), min_size=1))
def test_commas_split_only_at_the_top_level(values):
    assert split(",".join(values)) == values


def test_a_grid_has_every_combination_and_zip_takes_them_in_step():
    words = ["hopper-ars", "swimmer-ars", "model.hidden=[],[8,8]", "Seed=0,1", "budget.steps=3"]
    grid, zipped = (
        {(x.task.name, x.model.hidden, x.seed) for x in plan(words, step).runs.values()}
        for step in (False, True)
    )
    assert len(grid) == 8
    assert {run[1:] for run in zipped} == {((), 0), ((8, 8), 1)}


def test_folders_stay_inside_the_sweep_and_apart():
    names = plan(["hopper-ars", "task.args.x=../a,..\\a,A,a," + "b" * 400], False).runs
    assert len({name.lower() for name in names}) == 5
    assert all(Path(name).name == name and len(name) < 200 for name in names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("method.population=8,9", "method.population=9: .*mirrored"),
        ("method.sigmaa=1,2", "Did you mean method.sigma"),
        ("seed=0,0", "twice"),
        ("seed=0 seed=1", "twice"),
        ("seed=0, 1", "no spaces"),
        ("seed=0,1 eval.seed=0,1,2 --zip", "seed has 2, eval.seed has 3"),
        (" ".join(f"task.args.{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghi"), "1,000,000,000 runs"),
    ],
)
def test_a_mistake_is_refused_before_any_run(words, message):
    with pytest.raises(UsageError, match=message):
        plan(["hopper-ars", *words.removesuffix("--zip").split()], "--zip" in words)


def test_a_failure_stops_no_other_run_and_is_tried_again(tmp_path):
    switch = tmp_path / "broken"
    switch.touch()
    tables = recipe("Faulty", fault="raise", switch=str(switch))
    words = ["sweep", saved(tables, tmp_path / "toy.toml"), "task.args.above=0.05,9", "--out", "sweep"]
    result = command(*words)
    assert result.returncode == 1
    assert "above=0.05 failed" in result.stdout and "gripper jammed" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr
    good = Path("sweep/toy,task.args.above=9")
    assert_same_state(good, train(tables, "alone", {"task.args.above": 9}))

    switch.unlink()
    written, result = (good / "train.log").read_text(), command(*words)
    assert result.returncode == 0, result.stderr
    assert "Faulty, task.args.above = 9\nrank" in result.stdout and "ranked apart" in result.stdout
    assert (good / "train.log").read_text() == written

    for other in ("method.lr=0.5", "seed=0,1"):
        refused = command(*words, other)
        assert refused.returncode == 2 and "holds another sweep" in refused.stderr


@pytest.mark.slow
def test_an_interrupted_sweep_saves_its_runs_and_goes_on(tmp_path):
    file = saved(recipe("Bandit", pause=0.01), tmp_path / "toy.toml")
    words = ["sweep", str(file), "seed=0,1", "--jobs", "2", "--out", "sweep"]
    runs = [Path(f"sweep/toy,seed={seed}") for seed in (0, 1)]
    with subprocess.Popen([*COVEY, *words, "budget.steps=100000"]) as sweep:
        wait_for(lambda: all((run / "metrics.jsonl").exists() and len(rows(run)) > 2 for run in runs))
        sweep.send_signal(signal.SIGTERM)
    assert sweep.returncode == 143
    assert all(index(run)["row"] == rows(run)[-1] for run in runs)
    steps = max(len(rows(run)) for run in runs)
    assert command(*words, f"budget.steps={steps}").returncode == 0
    assert [rows(run)[-1]["step"] for run in runs] == [steps, steps]


def test_a_sweep_that_cannot_start_is_a_mistake_and_leaves_its_folder_free():
    for typo in ("CartPol-v1", "KartPole-v1"):
        result = command("sweep", f"task.name=gym:{typo}", "--out", "sweep")
        assert result.returncode == 2 and 'Did you mean "CartPole-v1"' in result.stderr


def test_the_rank_sweep_example_is_sound():
    words = (ROOT / "examples/rank_sweep.sh").read_text().partition("covey sweep")[2].partition("--out")[0]
    recipes = plan(words.replace("\\", "").split(), False).runs.values()
    assert len({(x.method.rank, x.seed) for x in recipes}) == len(recipes) > 4


def test_a_sweep_may_go_on_with_whatever_resume_may_change():
    first, second = (plan(["concision-dapo", "seed=0,1", f"method.patience={x}"], False) for x in (5, 9))
    assert first.outline == second.outline
