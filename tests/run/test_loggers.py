import os

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import covey
from covey import UsageError, catalog
from runs import command, recipe, rows, saved, train


def test_both_are_off_by_default(run):
    assert not {"tensorboard", "wandb"} & {*os.listdir(run)}


def test_tensorboard_has_each_step_once_across_a_resume():
    train(recipe("Track", 2), "run", {"log.tensorboard": True})
    covey.resume("run", {"budget.steps": 4}, progress=False)
    events = EventAccumulator("run/tensorboard", {"tensors": 0}).Reload().Tensors("train/reward")
    logged = [(event.step, float(make_ndarray(event.tensor_proto))) for event in events]
    assert logged == [(row["step"], pytest.approx(row["train/reward"])) for row in rows("run")[1:]]


@pytest.mark.slow
def test_wandb_gets_the_metrics_under_one_id(tmp_path):
    offline = os.environ | {"WANDB_MODE": "offline", "HOME": str(tmp_path)}
    file = saved(recipe("Track", 2) | {"log": {"wandb": "mine"}}, tmp_path / "recipe.toml")
    for steps in (1, 2):
        result = command("train", file, f"budget.steps={steps}", "--out", "run", env=offline)
        assert result.returncode == 0, result.stderr
    logs = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name
    assert repr(rows("run")[-1]["train/reward"]).encode() in logs[1].read_bytes()


def test_a_missing_extra_is_named_before_any_work(monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install 'covey\[wandb\]'"):
        train(recipe("Track"), "run", {"log.wandb": True})
    assert not os.path.exists("run")
