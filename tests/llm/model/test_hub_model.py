import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import covey
from covey import UsageError
from covey.llm.model import hub
from runs import train

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_real_model_from_the_hub_trains_exports_and_answers_as_peft_does():
    try:
        commit = hub.commit(NAME, hub.fetch(NAME, None, "config.json"))
    except UsageError as error:
        pytest.skip(str(error))
    changes = {"method.population": 4, "method.prompts": 2, "method.sigma": 0.05, "budget.steps": 1}
    run = train("concision-lora-es", "run", changes | {"task.max_tokens": 10, "eval.episodes": 1})
    assert json.loads((run / "run.json").read_text())["versions"][NAME] == commit
    assert any(up.any() for _, up in covey.load(run).adapter.factors.values())

    covey.export(run, Path("adapter"))
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
        Path("adapter").absolute(),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    *asked, answer = json.loads((run / "transcripts/step-000001.jsonl").read_text())["messages"]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(reply, skip_special_tokens=True) == answer["content"]
