"""Quantized models, against what transformers and torchao make of their exports."""

from pathlib import Path

import pytest
import torch

import covey
import tiny
from covey import UsageError
from covey.llm.engine.choice import open_engine
from covey.llm.engine.protocol import Limits
from covey.llm.search.noise_table import NoiseTable
from runs import rows, slow, train

PROMPT, REPLY = [0, 3, 9, 10, 11, 2, 4], [12, 13, 14, 15]
NAME = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its widths suit int4's groups."""
    return tiny.save(tmp_path_factory.mktemp("wide"), intermediate_size=64)


def log_probs(run, step=None):
    model = covey.load(run, step=step)
    network = model.load_network(torch.device("cpu"))
    return open_engine(network, (), Limits(1, 2**30)).log_probs(model.members(network), [(PROMPT, REPLY)])[0]


def following(source, method):
    return tiny.recipe("", method=method, steps=0) | {"model": {"init": str(source)}}


@pytest.mark.parametrize(("form", "sigma"), [("int8", 7), ("int4", 0.5)])
def test_the_export_is_a_quantized_model_for_transformers_and_for_covey(wide, form, sigma):
    changes = {"model.quantize": form, "method.sigma": sigma, "method.lr": sigma}
    run = train(tiny.recipe(wide, method="quantized-es"), "run", changes)
    covey.export(run, Path("out"))
    model, codes = tiny.reference("out"), covey.load(run).weights[NAME]
    expected = model(torch.tensor([PROMPT + REPLY])).logits[0, 6:-1].log_softmax(-1)[range(4), REPLY]
    assert log_probs(run) == pytest.approx(expected.tolist(), abs=1e-4) and rows(run)[-1]["eval/kl"] > 0
    assert 0 < rows(run)[1]["train/moved"] < 1
    assert torch.equal(model.get_parameter(NAME).qdata, codes) and codes.dtype == torch.int8
    assert (codes.min(), codes.max()) == ((-128, 127) if form == "int8" else (-8, 7))
    again = train(tiny.recipe(Path("out").resolve(), steps=0), "again")
    assert rows(again)[0]["eval/reward"] == rows(run)[-1]["eval/reward"]
    with pytest.raises(UsageError, match=f"is saved in {form}"):
        train(tiny.recipe(Path("out").resolve(), method="full-es"), "floats")
    covey.export(again, Path("twice"), merge=True)
    assert torch.equal(tiny.reference("twice").get_parameter(NAME).qdata, codes)


def test_an_adapter_is_rounded_once_and_only_when_it_must_be(wide):
    int4, one_step = {"model.quantize": "int4"}, {"budget.steps": 1}
    codes = train(tiny.recipe(wide, method="quantized-es", steps=1), "codes", int4 | {"method.lr": 0.1})
    with pytest.raises(UsageError, match=r'Set model.quantize = "int4" too'):
        train(following(codes, "quantized-es"), "refused", one_step)
    both = train(following(codes, "lora-es"), "both", one_step)
    covey.export(both, Path("out"))
    again = train(tiny.recipe(Path("out/adapter").resolve(), steps=0), "again")
    assert log_probs(again) == pytest.approx(log_probs(both), abs=1e-4) != log_probs(codes)

    floats = train(tiny.recipe(wide, steps=1), "floats")
    covey.export(floats, Path("merged"), merge=True)
    rounded = train(tiny.recipe(Path("merged").resolve(), method="quantized-es", steps=0), "rounded")
    chained = train(following(floats, "quantized-es"), "chained")
    assert log_probs(chained) == pytest.approx(log_probs(rounded), abs=1e-4) != log_probs(floats)


def test_an_update_that_moves_no_code_is_said(wide, caplog):
    run = train(tiny.recipe(wide, method="quantized-es", steps=3), "run", {"method.lr": 1e-3})
    assert rows(run)[-1]["train/moved"] == 0 and "too small to move any code" in caplog.text


def test_rounded_noise_is_whole_and_unbiased():
    noise, plain, rounded = NoiseTable(0, torch.device("cpu")), *torch.empty(2, 10**6)
    noise.add(None, 0.3, (1, 2, 3), out=plain)
    noise.rounded(0.3).add(None, 1.0, (1, 2, 3), out=rounded)
    assert (rounded == rounded.round()).all() and (rounded - plain).abs().max() < 1
    for side in plain > 0, plain < 0:
        assert rounded[side].mean().item() == pytest.approx(plain[side].mean().item(), abs=0.003)


def test_members_stay_in_range_and_updates_below_a_level_add_up(wide):
    task, trainer = tiny.opened(tiny.recipe(wide, method="quantized-es"), {"method.sigma": 3})
    network, start = task.engine.network, task.engine.network.base(NAME).int()
    up, down = (trainer.members([member]).weights[NAME].int() - start for member in (0, 1))
    free = start.abs() < 100
    assert (up == -down)[free].all() and up.abs().max() < 20 and up.float().std() == pytest.approx(3, rel=0.1)

    codes, residual = start.float(), 0
    for step in range(12):
        trainer._space.move(0, [(0, 0.09)], 3)
        owed = 0.09 * up / 3 + 0.9 * residual
        codes, residual = codes + owed.round(), owed - owed.round()
        assert step or torch.equal(codes, start.float())
    moved = trainer.model().weights[NAME]
    assert (moved == codes)[free].float().mean() > 0.97 and (moved != start).float().mean() > 0.2
    held = [*network.parameters.values(), *trainer.model().weights.values()]
    assert not any(x.is_floating_point() and x.shape == start.shape for x in held)


@pytest.mark.parametrize(
    ("first", "second", "exact"),
    [
        ("quantized-es", "full-es", True),
        slow("quantized-es", "dapo", True),
        slow("lowrank-es", "quantized-es", False),
        ("dapo", "quantized-es", False),
        ("lora-es", "joint", True),
        slow("joint", "lowrank-es", True),
    ],
)
def test_any_run_starts_from_any_other(wide, first, second, exact):
    source = train(tiny.recipe(wide, method=first), "source")
    run = train(following(source, second), "run", {"budget.steps": 1, "checkpoint.keep_every": 1})
    start, base = log_probs(run, step=0), train(tiny.recipe(wide, steps=0), "base")
    assert start == pytest.approx(log_probs(source), abs=1e-4 if exact else 0.15)
    assert start != pytest.approx(log_probs(base), abs=0.15)


@pytest.mark.parametrize(
    ("layout", "method", "form", "message"),
    [
        ("gpt2", "quantized-es", "int8", "h.0.attn.c_attn of .* cannot be quantized to int8: it is a Conv1D"),
        ("llama", "lora-es", "int4", 'down_proj of .* its 48 inputs are not a multiple of 32. Use "int8"'),
        ("llama", "full-es", "int8", "full-es trains floats here. Use quantized-es"),
        ("llama", "quantized-es", "none", "trains codes here"),
    ],
)
def test_what_cannot_be_quantized_is_refused(layout, method, form, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(
            tiny.recipe(tiny.save(tmp_path / "model", layout), method=method), "run", {"model.quantize": form}
        )
    assert not Path("run").exists()
