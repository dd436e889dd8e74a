"""Every type of causal model that transformers lists, as a tiny random model.

`make test-all` runs them all. A type is skipped if transformers cannot build and run a tiny model of it.
"""

import peft
import pytest
import torch
import transformers

import covey
import model_types
import tiny
from covey import UsageError
from covey.llm.trainers.prefix_packing import PrefixTree
from members import answer, load, merged, population, prompts
from runs import quick_for, train

PACKED = {
    "gpt_neox": "dense, with attention and MLP side by side",
    "phi3": "dense, with fused projections",
    "gemma4_text": "sliding windows, and inputs to each layer",
    "olmo3": "sliding windows",
    "mixtral": "experts",
    "qwen2_moe": "experts, and a shared one",
    "deepseek_v3": "latent attention and experts",
}
PADDED = {
    "bloom": "attention of its own",
    "gemma2": "capped attention scores",
    "gpt_oss": "attention sinks",
    "llama4_text": "chunked attention",
    "qwen3_next": "linear attention",
    "lfm2": "convolutions",
    "mamba2": "state space",
    "granitemoehybrid": "state space, attention and experts",
    "trocr": "positions that padding would shift",
    "rwkv": "a state that a batch cannot use",
}
REFUSED = {
    "cpmant": "depends on the text that follows",
    "moshi": "generate one thing",
    "prophetnet": "cannot make .* continue a text",
    "xlm": "depends on the text that follows",
    "xlnet": "depends on the text that follows",
}
NO_GRADIENTS = "reformer"  # its reversible layers give none outside training mode
TYPES = [name for name in model_types.ALL if name not in REFUSED]


@pytest.fixture
def folder(model_type, tmp_path):
    try:
        model_types.save(tmp_path / "base", model_type)
        tiny.reference(tmp_path / "base")(torch.tensor(prompts([3])), use_cache=False)
    except Exception as error:
        if model_type in PACKED | PADDED:
            raise
        pytest.skip(f"no tiny model: {str(error)[:100]}")
    return tmp_path / "base"


def own_log_probs(model, prompt, reply):
    tokens = torch.tensor([[*prompt, *reply[:-1]]])
    inputs = model.prepare_inputs_for_generation(tokens, position_ids=torch.arange(tokens.shape[1])[None])
    logits = model(**inputs | {"use_cache": False, "logits_to_keep": 0}).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(reply)), reply]


@pytest.mark.parametrize("model_type", quick_for(*PACKED, *PADDED, among=TYPES))
def test_each_member_replies_and_scores_as_transformers_does_on_its_merged_weights(model_type, folder):
    engine, base = load(folder, rows=5), tiny.reference(folder).requires_grad_(False)
    network = engine.network
    if model_type in PACKED | PADDED:
        assert network.structure.packs == (model_type in PACKED)
    members = population(network, 2)
    models = [merged(base, members, member) for member in range(2)]
    rows = [(member, prompt, 8) for member in range(2) for prompt in prompts([1, 6, 19])]
    replies = [completion.tokens for completion in answer(engine, members, rows)]
    assert replies == [tiny.greedy(models[member], prompt, limit) for member, prompt, limit in rows]

    turns = [(prompt, reply) for (_, prompt, _), reply in zip(rows[:3], replies, strict=False)]
    name, (down, up) = next(iter(members.adapters.factors.items()))
    weight, _ = models[0].get_submodule(name).weight.requires_grad_(), up.requires_grad_()
    expected = [own_log_probs(models[0], *turn) for turn in turns]
    for found, own in zip(engine.log_probs(members, turns), expected, strict=True):
        assert found == pytest.approx(own.tolist(), abs=2e-3)
    if model_type == NO_GRADIENTS:
        return
    (tree,) = PrefixTree.forest(turns, 100, 100, network.structure)
    tree.log_probs(network, members, 1.0).sum().backward()
    torch.cat(expected).sum().backward()
    gradient = 0.7 * down[0] @ (weight.grad if network.linears[name].transposed else weight.grad.T)
    assert (up.grad[0] - gradient).norm() <= 0.01 * gradient.norm() + 1e-5


@pytest.mark.parametrize("model_type", quick_for("qwen2_moe", "mamba2", among=TYPES))
def test_sft_dapo_and_es_train_it_and_the_export_replies_alike(model_type, folder):
    tables, before = tiny.recipe(folder, "Taught", "sft", steps=1), 0.0
    methods = [tables["method"], tiny.recipe(folder, method="dapo")["method"]]
    if model_type == NO_GRADIENTS:
        with pytest.raises(UsageError, match="Use an ES method"):
            train(tables, "refused")
        tables, methods = tiny.recipe(folder, "Lottery", steps=1), []
    for method in [*methods, {"name": "lora-es", "temperature": 0.01, "relative_sigma": 100}]:
        run = train(tables | {"method": method}, method["name"])
        factors = covey.load(run).adapter.factors
        size = sum(float(up.abs().sum()) for _, up in factors.values())
        assert size != pytest.approx(before, rel=1e-6), method["name"]
        tables = tiny.recipe(folder, "Lottery", steps=1) | {"model": {"init": str(run)}}
        tables["task"]["max_tokens"], before = 3, size

    covey.export(run, out := folder.with_name("export"))
    is_adapter = (out / "adapter_config.json").exists()
    assert is_adapter or model_type != "qwen2_moe"  # PEFT refuses or misreads some types, which are merged
    exported = (
        peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    ).from_pretrained(out)
    engine, (prompt,), reply = load(folder), prompts([9]), [20, 30, 8]
    (found,) = engine.log_probs(covey.load(run).members(engine.network), [(prompt, reply)])
    assert found == pytest.approx(own_log_probs(exported.eval(), prompt, reply).tolist(), abs=2e-3)


@pytest.mark.parametrize("model_type", quick_for("xlnet", among=REFUSED))
def test_a_type_that_cannot_be_trained_is_refused_with_the_cause(model_type, folder):
    with pytest.raises(UsageError, match=REFUSED[model_type]):
        load(folder)
