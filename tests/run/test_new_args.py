"""A resume with other task.args, as for a curriculum by hand."""

import shutil

import pytest

import covey
from covey import UsageError
from covey.reports import groups, runs
from runs import SLIDER, TOYS, assert_same_state, index, quick_for, recipe, rows, small_recipe, train

SERVO = SLIDER.replace("Slider", "Servo")
TASKS = {"host": (SERVO, "bonus"), "device": (f"{TOYS.with_name('jax_toys.py')}:Target", "constant")}
CASES = ["ars host", "ppo host", "ppo device", "auto-es host", "pbt host", "erl host"]


def resume(run, overrides):
    return covey.resume(run, overrides, progress=False)


@pytest.mark.parametrize("case", quick_for("ars host", "ppo host", "auto-es host", among=CASES))
def test_no_score_of_the_earlier_task_is_kept(case):
    method, backend = case.split()
    task, key = TASKS[backend]
    run = train(small_recipe(task, method, **{key: 100.0}), "run")
    resume(run, {f"task.args.{key}": -100.0, "budget.steps": 8})
    later = [row["train/reward"] for row in rows(run)[5:] if row["train/reward"] is not None]
    assert later == pytest.approx(
        [-100 * row["train/length"] for row in rows(run)[5:] if row["train/reward"]], rel=0.03
    )
    assert later
    assert index(run)["best"]["reward"] == covey.evaluate(run, best=True).reward < 0
    (read,) = runs.read([run])
    assert [row["step"] for row in read.evaluations] == [6, 8]
    assert read.baseline["eval/reward"] < 0
    assert read.series("train/reward", "step")[0].min() > 4


def test_a_target_that_was_reached_on_the_earlier_task_does_not_end_the_next_stage():
    run = train(recipe(SERVO, bonus=1.0) | {"budget": {"reward": 10, "steps": 4}}, "run")
    assert rows(run)[-1]["step"] == 0
    assert rows(resume(run, {"task.args.bonus": -1.0}))[-1]["step"] == 4


def test_a_stop_before_the_next_checkpoint_changes_nothing(monkeypatch):
    whole = train(small_recipe(SERVO, "ppo"), "whole")
    broken, change = (
        shutil.copytree(whole, whole.with_name("broken")),
        {"task.args.bonus": 3.0, "budget.steps": 8},
    )
    resume(whole, change)
    with monkeypatch.context() as patch, pytest.raises(covey.RunError):
        patch.setattr("covey.run.loop.Loop._rescore", lambda _: open("/no/such/disk"))  # noqa: SIM115
        resume(broken, change)
    assert runs.read([broken])[0].evaluations == []
    assert_same_state(resume(broken, None), whole)
    assert index(broken)["best"] == index(whole)["best"]


def test_train_still_refuses_and_a_report_ranks_the_run_apart():
    run = train(recipe(SERVO, 2, bonus=1.0), "staged")
    with pytest.raises(UsageError, match=r"its task\.args is.*`covey resume` can"):
        train(recipe(SERVO, 4, bonus=2.0), run)
    resume(run, {"task.args.bonus": 2.0, "budget.steps": 4})
    with pytest.raises(UsageError, match=r"its task\.args is"):
        train(recipe(SERVO, 6, bonus=1.0), run)
    found = runs.read([run, train(recipe(SERVO, 4, bonus=2.0) | {"seed": 1}, "direct")])
    assert [one.variant for one in groups.compare(found)] == [
        {"task.args before": "{bonus = 1.0} up to step 2"},
        {"task.args before": "unset"},
    ]


def test_arguments_that_fail_leave_the_run_as_it_was():
    run = train(recipe(SERVO, 2), "run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match="bonsu"):
        resume(run, {"task.args.bonsu": 1, "budget.steps": 4})
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
