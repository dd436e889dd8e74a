"""What Covey does on a machine with NVIDIA GPUs, as far as a stand-in for nvidia-smi can show."""

from pathlib import Path

import pytest
import torch

import gpus
from covey import UsageError
from covey.control.device import hardware as jax_hardware
from covey.llm.model import hardware
from covey.recipe.settings import ComputeSettings
from covey.sweeps import runner
from covey.sweeps.plan import plan
from covey.system import nvidia

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a real GPU")


@pytest.mark.parametrize(
    ("allowed", "expected"), [(None, ["0", "1", "2"]), ("2, 0", ["2", "0"]), ("", []), ("-1", [])]
)
def test_the_visible_gpus_follow_the_variable(monkeypatch, allowed, expected):
    gpus.pretend(monkeypatch, 3)
    if allowed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert nvidia.visible() == expected


@no_gpu
@pytest.mark.parametrize(
    ("built", "cause"), [(None, "built without CUDA"), ("13.0", "580 or later.*has 535.1")]
)
def test_a_gpu_that_pytorch_cannot_use_is_explained(monkeypatch, caplog, built, cause):
    gpus.pretend(monkeypatch, 1, driver="535.1")
    monkeypatch.setattr(torch.version, "cuda", built)
    with pytest.raises(UsageError, match=cause):
        hardware.find_device("cuda")
    assert hardware.find_device("auto").type == "cpu" and "runs on the CPU, because PyTorch" in caplog.text


@no_gpu
def test_a_gpu_that_jax_cannot_use_is_explained(monkeypatch):
    gpus.pretend(monkeypatch, 1)
    with pytest.raises(UsageError, match=r"covey\[cuda\]"):
        jax_hardware.find_devices(ComputeSettings(device="cuda"))


@pytest.mark.parametrize(
    ("task", "cuda", "expected"),
    [
        ("jax:CartPole-v1", "13", ["0", "1", "1"]),
        ("jax:CartPole-v1", None, [None] * 3),
        ("gym:CartPole-v1", "13", [None] * 3),
    ],
)
def test_a_sweep_gives_each_run_a_gpu_that_is_free(monkeypatch, task, cuda, expected):
    gpus.pretend(monkeypatch, 2)
    monkeypatch.setattr(nvidia, "jax_cuda", lambda: cuda)
    started = []

    class Run:
        def __init__(self, tables, out, directory, variables=None):
            self.has_ended = False
            started.append((self, (variables or {}).get("CUDA_VISIBLE_DEVICES")))

    monkeypatch.setattr(runner, "BackgroundRun", Run)
    recipes = [*plan([f"task.name={task}", "method.name=openes", "seed=0,1,2"], False).runs.values()]
    with runner._launcher(recipes, None) as (start, _):
        start(recipes[0], Path("a"))
        start(recipes[1], Path("b")).has_ended = True
        start(recipes[2], Path("c"))
    assert [gpu for _, gpu in started] == expected
