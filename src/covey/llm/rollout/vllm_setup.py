"""Starts vLLM: refuses what it cannot serve, sizes it for the recipe, and tests that adapters work."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from covey.errors import RunError, UsageError
from covey.llm.engine.choice import open_engine
from covey.llm.engine.protocol import Engine, Limits, Members
from covey.llm.engine.vllm_client import VllmEngine
from covey.llm.language_model import LanguageModel
from covey.llm.model import hardware, hub
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.chat import Chat
from covey.llm.model.multi_lora import MultiLora
from covey.llm.search.adapter_shape import AdapterShape
from covey.llm.settings.es import VLLM_RANKS, Adapted, LanguageMethod, LoraEs
from covey.llm.tasks.protocol import LanguageTaskSettings
from covey.recipe.settings import Recipe

_GPU_SHARE = 0.85  # when vLLM has the GPU to itself
# The prompt length that a CPU's KV cache is sized for; with longer prompts, vLLM runs fewer at once.
_PROMPT_TOKENS = 512
_PASS_TOKENS = {"cpu": 2048, "cuda": 8192}
_HOTTEST = 2
_TORCH = 'compute.engine = "torch"'


def check_settings(task: LanguageTaskSettings, method: LanguageMethod | None) -> None:
    """Refuse what needs the PyTorch engine. `method` is None if nothing is trained."""
    if method and method.is_relative:
        raise UsageError(
            f"This run's noise needs the model's activations, which vLLM does not give. Set {_TORCH}, or "
            "start a run without relative_sigma and relative_lr."
        )
    if task.choices:
        raise UsageError(f"task.choices needs the PyTorch engine. Set {_TORCH}, or leave task.choices out.")


def start(
    recipe: Recipe, model: LanguageModel, chat: Chat, device: torch.device, rows: int, taken: int
) -> VllmEngine:
    """Start a `VllmEngine`. `taken` is the method's memory, including PyTorch's copy of the model."""
    method, base = recipe.method, model.description
    assert isinstance(method, Adapted)  # recipe validation has checked this
    outline = hub.outline(base.name, base.revision, base.dtype)
    shape = AdapterShape.chosen(method, outline, model.adapter)
    _check(shape, model, outline, device)
    sides = [getattr(method, side, method) for side in ("learner", "strategy")]
    if (temperature := max(getattr(x, "temperature", 0) for x in (recipe.eval, *sides))) > _HOTTEST:
        raise UsageError(
            f"vLLM samples at temperatures up to {_HOTTEST}, not {temperature:g}. Lower it, or set {_TORCH}."
        )
    hub.fetch_weights(base.name, base.revision)  # vLLM would fetch them in silence, which looks like a hang
    rows = min(rows, max(method.episodes_per_step, recipe.eval.episodes))
    if isinstance(method, LoraEs):  # ES needs no gradients, so only vLLM loads the weights
        network, outline.device = outline, torch.device("cpu")
        hub.read_generation_config(outline, base.name, base.revision)
        share, spare = _GPU_SHARE, hardware.spare(network.device, 0)
    else:
        both, way_out = taken + outline.bytes(), f"Set {_TORCH}, or use a smaller model."
        hardware.require(both, device, f"{method.name} with vLLM's own copy of {base.name}", way_out)
        network, spare = model.load_network(device), hardware.spare(device, both) // 2
        open_engine(network, (), Limits(rows, spare))  # the gradients' passes need what this finds out
        share = (outline.bytes() + spare) / hardware.capacity(device)

    rank = min(rank for rank in VLLM_RANKS if rank >= shape.rank)
    slot_bytes = rank * outline.dtype.itemsize * sum(x.inputs + x.outputs for x in outline.linears.values())
    room = int(share * hardware.capacity(device)) - outline.bytes()
    members = min(method.members, rows)
    arguments: dict[str, Any] = {"model": base.name, "revision": base.revision, "dtype": base.dtype}
    arguments |= {"max_num_seqs": rows, "max_lora_rank": rank}
    arguments["max_num_batched_tokens"] = max(rows, _PASS_TOKENS[device.type])
    # By default vLLM also wraps the output layer, and then fails to score a text on a CPU.
    arguments["lora_target_modules"] = sorted({name.rpartition(".")[2] for name in shape.modules})
    # vLLM keeps a second copy of each adapter in use, on the device but outside its own share of the memory.
    arguments["max_loras"] = max(min(members, room // 8 // slot_bytes), 1)
    variables = {"OMP_NUM_THREADS": str(recipe.compute.workers)} if recipe.compute.workers else {}
    if device.type == "cpu":
        cache = rows * outline.row_bytes(base.max_tokens + _PROMPT_TOKENS) + outline.row_bytes(
            outline.context
        )
        arguments |= {"kv_cache_memory_bytes": min(cache, spare), "enforce_eager": True}
    else:
        arguments["gpu_memory_utilization"] = share
        if device.index is not None:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[device.index] if visible else str(device.index)
            )

    engine = VllmEngine(network, chat.stops(network.module), Limits(rows, spare), recipe.compute.timeout)
    try:
        engine.start(device.type, arguments, variables)
        check_adapters(engine, shape.modules)
    except BaseException as error:
        engine.close()
        raise (UsageError(str(error)) if isinstance(error, RunError) else error) from None
    return engine


def _check(shape: AdapterShape, model: LanguageModel, outline: CausalLM, device: torch.device) -> None:
    if device.type == "mps":
        raise UsageError(f"vLLM does not run on an Apple GPU. Set {_TORCH}.")
    if device.type == "cuda" and model.description.dtype == "float32":
        raise UsageError(
            "On a GPU, vLLM serves adapters only in bfloat16 or float16, and the model is in float32. Set "
            f'model.dtype = "float16" (or "bfloat16", if the GPU has it) in a new run, or set {_TORCH}.'
        )
    if any(outline.linears[name].transposed for name in shape.modules):
        raise UsageError(f"vLLM serves no adapter on a model of GPT-2's kind. Set {_TORCH}.")
    if model.description.quantize:
        raise UsageError(f"A quantized model needs the PyTorch engine. Set {_TORCH}.")
    if outline.rope.switches:
        raise UsageError(f"vLLM applies this model's LongRoPE differently from transformers. Set {_TORCH}.")
    if model.weights:
        raise UsageError(
            f"The model's own weights have been trained, and vLLM loads only the base model's. Set {_TORCH}, "
            "or `covey export` the model and give that folder as model.name."
        )
    if (old := model.adapter) and not (shape.holds(old) and shape.rank <= VLLM_RANKS[-1]):
        raise UsageError(
            f"The adapter to start from has rank {old.rank} and alpha {old.alpha:g} on {len(old.factors)} "
            "modules, and vLLM cannot merge it to serve another. Match method.rank, method.alpha, "
            f"method.targets and method.layers to it, or set {_TORCH}."
        )


def check_adapters(engine: Engine, names: Iterable[str]) -> None:
    """Check that each kind of adapter has an effect, because vLLM silently skips unknown module names."""
    network, random = engine.network, torch.Generator().manual_seed(0)
    # Test the lowest module of each kind, since the most layers see its effect.
    kinds = {name.rpartition(".")[2]: name for name in sorted(names, key=network.layer_of, reverse=True)}
    turn = [([1, 2, 3], [4, 5, 6, 7])]
    for name in kinds.values():
        linear = network.linears[name]
        down, up = (torch.randn(1, 1, side, generator=random) for side in (linear.inputs, linear.outputs))
        off, on = (
            engine.log_probs(Members({}, MultiLora({name: (down, up)}, scale)), turn)
            for scale in (1e-30, 1.0)
        )
        if off == on:
            raise UsageError(
                f"vLLM ignores an adapter on {name} of this model. Leave that kind out of method.targets, "
                f"or set {_TORCH}."
            )
