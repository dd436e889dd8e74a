import json
import os
import shlex
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import covey
import tiny
from covey import UsageError
from covey.llm.engine.choice import open_engine
from covey.llm.engine.protocol import Limits
from runs import command, rows, saved, slow, train

PROMPT, REPLY = [0, 3, 9, 10, 2, 4], list(range(6, 30))


def own_log_probs(run):
    model = covey.load(run)
    network = model.load_network(torch.device("cpu"))
    return open_engine(network, (), Limits(1, 2**30)).log_probs(model.members(network), [(PROMPT, REPLY)])[0]


def log_probs(model):
    logits = model(torch.tensor([PROMPT + REPLY])).logits[0, len(PROMPT) - 1 : -1]
    return logits.log_softmax(-1)[range(len(REPLY)), REPLY].tolist()


def export(run, out, merge=False):
    covey.export(run, Path(out), merge=merge)
    return os.path.abspath(out)


@pytest.mark.parametrize("layout", ["llama", "qwen3", "gemma3_text", "gemma3", "gpt2"])
@pytest.mark.parametrize("method", ["lora-es", slow("lowrank-es"), "full-es"])
def test_peft_and_transformers_load_an_export_and_give_the_trained_logits(tmp_path, layout, method):
    base = tiny.save(tmp_path / "base", layout)
    changes = {"method.layers": 2, "method.alpha": 12.5} if method == "lora-es" else {}
    run = train(
        tiny.recipe(base, method=method, steps=2),
        "run",
        changes | {"method.temperature": 2, "method.prompts": 6},
    )
    expected = pytest.approx(own_log_probs(run), abs=1e-3)
    assert log_probs(tiny.reference(base)) != expected
    assert log_probs(tiny.reference(export(run, "whole", merge=method == "lora-es"))) == expected
    assert transformers.AutoTokenizer.from_pretrained("whole").chat_template == tiny.TEMPLATE
    if method == "lora-es":
        assert log_probs(peft.AutoPeftModelForCausalLM.from_pretrained(export(run, "adapter"))) == expected
        assert transformers.AutoTokenizer.from_pretrained("adapter").chat_template == tiny.TEMPLATE


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    return train(tiny.recipe(llama), tmp_path_factory.mktemp("trained"), {"task.system": "hi"})


def test_generate_answers_as_the_evaluation_did(trained):
    talks = [json.loads(line)["messages"] for line in (trained / "transcripts/step-000004.jsonl").open()]
    model = covey.load(trained)
    assert model.generate([talk[1]["content"] for talk in talks]) == [talk[2]["content"] for talk in talks]
    assert model.generate(talks[0][1]["content"]) == model.generate(talks[0][:2]) == talks[0][2]["content"]
    samples = [model.generate("b", temperature=2.0, seed=seed, max_tokens=20) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    with pytest.raises(UsageError, match="context of 256"):
        model.generate("b" * 300)


def test_an_export_replaces_an_export_and_nothing_else(trained):
    export(trained, "out", merge=True)
    export(trained, "out")
    assert "model.safetensors" not in os.listdir("out")
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"notes\.txt, which would be lost"):
        export(trained, "out")
    with pytest.raises(UsageError, match="is a file"):
        export(trained, "out/notes.txt")
    assert os.listdir() == ["out"]


def pefts_adapter(base, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options
    )
    model = peft.get_peft_model(tiny.reference(base), config)
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize("matches", [True, False])
def test_a_peft_adapter_is_trained_on_from_where_it_is(llama, caplog, matches):
    expected = pytest.approx(log_probs(pefts_adapter(llama, use_rslora=not matches)), abs=1e-3)
    changes = {"method.rank": 4, "method.alpha": 6, "method.targets": ["q_proj", "v_proj"]}
    run = train(tiny.recipe("adapter", steps=0), "run", changes)
    assert own_log_probs(run) == expected
    assert ("merged into the weights" in caplog.text) != matches
    assert ("adapter_config.json" in os.listdir(export(run, "out"))) == matches
    assert rows(covey.resume(run, {"budget.steps": 1}, progress=False))[-1]["step"] == 1


@pytest.mark.parametrize(
    "wrong", [("base_model.model.", ""), ("model.layers", "layers"), ("lora_B", "lora_C")]
)
def test_an_adapter_with_the_wrong_keys_is_an_error(llama, wrong):
    pefts_adapter(llama)
    file = "adapter/adapter_model.safetensors"
    save_file({key.replace(*wrong): x.clone() for key, x in load_file(file).items()}, file)
    with pytest.raises(UsageError, match="merge_and_unload"):
        train(tiny.recipe("adapter"), "run")


def test_an_adapter_that_changes_its_base_weights_is_an_error(llama):
    pefts_adapter(llama)
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(UsageError, match="pissa"):
        train(tiny.recipe("adapter"), "run")


def test_an_adapters_own_chat_template_is_used_and_exported(tmp_path):
    pefts_adapter(tiny.save(tmp_path / "base", template=None))
    tiny.tokenizer().save_pretrained("adapter")
    run = train(tiny.recipe("adapter", steps=0), "run")
    assert tiny.END in covey.load(run).load_chat().encode([{"role": "user", "content": "a"}])
    assert transformers.AutoTokenizer.from_pretrained(export(run, "out")).chat_template == tiny.TEMPLATE


@pytest.mark.slow
def test_the_command_reports_and_suggests_an_export_that_works(llama):
    done = command("train", saved(tiny.recipe(llama, steps=1), Path("r.toml")), "--out", "run")
    assert done.returncode == 0
    assert "% exact" in done.stdout
    (finding,) = (line for line in done.stderr.splitlines() if not line.startswith(("lora-es on", "step ")))
    assert "replies were truncated" in finding  # a random model never ends a reply
    (line,) = (line for line in done.stdout.splitlines() if "covey export" in line)
    assert command(*shlex.split(line)[1:], "--merge").stdout == "model\n"
    assert Path("model/config.json").exists()
