"""Checks of the language paths, on small random models. The reference is transformers' own, on the CPU."""

import copy
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import tokenizers
import torch
import transformers

from covey.doctor.checks import Check, Checks, Finding, expect, opened, speed
from covey.llm.engine.protocol import Completion, Members, Request
from covey.llm.model import hardware, hub
from covey.llm.model.multi_lora import MultiLora
from covey.llm.rollout.runner import LanguageTask
from covey.llm.trainers.prefix_packing import PrefixTree
from covey.system import nvidia

_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "initializer_range": 0.05}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 257, "eos_token_id": 256}
_MODELS: dict[str, dict[str, Any]] = {"llama": {}, "lfm2": {"layer_types": ["conv", "full_attention"]}}
_PROMPTS, _TOKENS, _MEMBERS, _RANK = ([5, 6, 7], list(range(10, 50))), 8, 2, 8
_TOLERANCE = {
    "float32": 1e-3,
    "bfloat16": 0.1,
    "float16": 0.02,
}  # of a log-probability, or a gradient's share
_INT8_TOLERANCE = 0.15


def checks() -> Checks:
    devices = ["cpu", *(f"cuda:{index}" for index in range(hardware.cuda_count()))]
    devices += ["mps"] * torch.backends.mps.is_available()
    if nvidia.visible() and not hardware.cuda_count():
        yield Finding("absent", "Language models, on cuda", hardware.why_no_cuda() or "PyTorch finds no GPU.")
    for device in devices:
        yield Check(f"The packed engine, on {device}", partial(_replies, "llama", device, {}))
        yield Check(f"The padded engine, on {device}", partial(_replies, "lfm2", device, {}))
        yield Check(f"int8, on {device}", partial(_replies, "llama", device, {"model.quantize": "int8"}))
        yield Check(f"Gradients, on {device}", partial(_gradients, device))
    if find_spec("vllm"):
        device = "cuda:0" if hardware.cuda_count() else "cpu"
        yield Check(f"vLLM, on {device}", partial(_vllm, device))
    else:
        yield Finding("absent", "vLLM", "Run: pip install 'covey[vllm]'")


@cache
def _saved(model_type: str) -> Any:
    """Save a random model with a token for each byte, in the folder of its type's name, and return it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SHAPE | _MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: index for index, x in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    with hub.quiet():
        model.save_pretrained(model_type)
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(
            model_type
        )
    return model


def _settings(model_type: str, device: str, method: str) -> dict[str, object]:
    _saved(model_type)
    settings = {"task.name": "reverse-text", "task.tags": False, "task.max_tokens": 16, "method.name": method}
    return settings | {"model.name": str(Path(model_type).resolve()), "compute.device": device}


def _population(task: LanguageTask) -> Members:
    network, random, factors = task.engine.network, torch.Generator().manual_seed(0), {}
    for name in network.choose_linears(None, None):
        sides = network.linears[name].inputs, network.linears[name].outputs
        down, up = (0.1 * torch.randn(_MEMBERS, _RANK, side, generator=random) for side in sides)
        factors[name] = down.to(network.device, network.dtype), up.to(network.device, network.dtype)
    return Members({}, MultiLora(factors, 1.0))


def _merged(model_type: str, members: Members, member: int) -> Any:
    assert members.adapters
    model = copy.deepcopy(_saved(model_type))
    for name, pair in members.adapters.factors.items():
        down, up = (x[member].detach().cpu().float() for x in pair)
        model.get_submodule(name).weight += up.T @ down
    return model


def _log_probs(model: Any, prompt: list[int], reply: list[int]) -> torch.Tensor:
    logits: torch.Tensor = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply]


def _replies(model_type: str, device: str, more: dict[str, object]) -> str:
    with opened(_settings(model_type, device, "lora-es") | more) as (opened_task, trainer):
        task, done = cast(LanguageTask, opened_task), list[tuple[int, list[int], Completion]]()

        def keep(member: int, prompt: list[int], completion: Completion) -> None:
            done.append((member, prompt, completion))

        members = _population(task)
        pairs = [(member, prompt) for member in range(_MEMBERS) for prompt in _PROMPTS]
        task.engine.generate(members, [Request(*pair, _TOKENS, partial(keep, *pair)) for pair in pairs])
        errors = [
            torch.tensor(x.log_probs) - _log_probs(_merged(model_type, members, member), prompt, x.tokens)
            for member, prompt, x in done
        ]
        tolerance = _INT8_TOLERANCE if "model.quantize" in more else _tolerance(task)
        expect(
            "The log-probabilities differ from transformers'",
            float(torch.cat(errors).abs().mean()),
            tolerance,
        )
        return speed(trainer, "tokens")


def _vllm(device: str) -> str:
    dtype = hardware.find_dtype("auto", torch.device(device))
    if device != "cpu" and dtype == "float32":  # this GPU lacks bfloat16, and vLLM's adapters need 16 bits
        dtype = "float16"
    return _replies("llama", device, {"compute.engine": "vllm", "model.dtype": dtype})


def _gradients(device: str) -> str:
    with opened(_settings("llama", device, "sft") | {"task.max_tokens": 256}) as (opened_task, trainer):
        task, reply = cast(LanguageTask, opened_task), list(range(60, 60 + _TOKENS))
        members, network = _population(task), task.engine.network
        assert members.adapters
        name, (down, up) = next(iter(members.adapters.factors.items()))
        reference = _merged("llama", members, 0)
        weight, _ = reference.get_submodule(name).weight.requires_grad_(), up.requires_grad_()
        (tree,) = PrefixTree.forest([(prompt, reply) for prompt in _PROMPTS], 1000, 2, network.structure)
        (found,) = torch.autograd.grad(tree.log_probs(network, members, 1.0).sum(), up)
        total = torch.cat([_log_probs(reference, prompt, reply) for prompt in _PROMPTS]).sum()
        expected = down[0].cpu().float() @ torch.autograd.grad(total, weight)[0].T
        error = (found[0].cpu().float() - expected).norm() / expected.norm()
        expect("The gradient differs from transformers'", float(error), _tolerance(task))
        return speed(trainer, "reply tokens")


def _tolerance(task: LanguageTask) -> float:
    return _TOLERANCE[str(task.engine.network.dtype).removeprefix("torch.")]
