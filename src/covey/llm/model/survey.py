"""Watches a model write a few tokens with transformers' own `generate`, to learn how it is built.

Nothing here knows a model's type, so a type that is newer than Covey works too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from covey.errors import UsageError
from covey.llm.model import logit_check
from covey.llm.model.causal_lm import CausalLM, Structure
from covey.system import memory

_PROMPT, _REPLY = 11, 3
_CHUNK_KEYS = ("mamba_chunk_size", "chunk_size")
# Past these lengths, a model scales its attention by the column of the cache, which padding shifts.
_COLUMN_KEYS = ("floor_scale", "log_scaling_n_floor")
_KV_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class CacheSurvey(NamedTuple):
    name: str | None  # of the argument that takes the model's cache; None if it keeps none
    has_attention: bool
    only_attention: bool  # whether keys and values are all that passes from one token to the next
    windows: dict[int, int | None]  # by layer: how many positions the cache keeps, or None for all


class _Pass(NamedTuple):
    tokens: int
    shapes: dict[str, list[torch.Size]]  # of the inputs of each linear module, in the order of the calls


def survey(network: CausalLM, name: str) -> CacheSurvey:
    """Set `network.structure`. Refuse a model whose replies would not be those that training scores."""
    length = max(min(_PROMPT, min([network.context, *network.rope.switches]) - _REPLY), 1)
    prompt = logit_check.random_tokens(length, network.vocabulary, seed=0)
    passes, norms, heads = list[_Pass](), list[torch.nn.Module](), list[Tensor]()
    try:
        with torch.inference_mode():
            with ExitStack() as hooks:
                _watch(network, passes, norms, hooks)
                hooks.enter_context(
                    network.head.register_forward_hook(lambda *call: heads.append(call[-1].clone()))
                )
                output = _generate(network, prompt)
            text, generated = output.sequences[0, :-1].tolist(), torch.cat(output.logits)
            # The second text begins as the first does, and then goes on otherwise.
            half, other = len(text) // 2, logit_check.random_tokens(len(text), network.vocabulary, seed=1)
            picks = [(row, at) for row in range(2) for at in range(len(text))]
            scored, changed = network.logits_at([text, text[:half] + other[half:]], [0, 0], picks).chunk(2)
    except (Exception, SystemExit) as error:
        if memory.ran_out(error):
            raise
        raise UsageError(
            f"transformers cannot make {name} continue a text: {type(error).__name__}: {str(error)[:300]}. "
            "Check its config.json, and that it is a causal language model that needs no input but text. If "
            "you have set model.quantize, try without it."
        ) from None
    if generated.isnan().any():
        raise UsageError(
            f"{name} gives NaN in {str(network.dtype).removeprefix('torch.')}. If that is float16, use "
            'model.dtype = "bfloat16" or "float32". Otherwise its weights are damaged.'
        )
    if not logit_check.agree(changed[:half], scored[:half], network.dtype):
        raise UsageError(
            f"What {name} predicts for a token depends on the text that follows it, as in a bidirectional "
            "model, so its replies cannot be scored. Use a causal model."
        )
    if not logit_check.agree(generated, scored[-_REPLY:], network.dtype, lenient=True):
        raise generates_otherwise(name)

    caches = {key: x for key, x in output.items() if key not in ("sequences", "logits") and x is not None}
    cache_name, cache = next(iter(caches.items()), (None, None))
    kept = sum(x.nbytes for x in _tensors(cache))
    layers = getattr(cache, "layers", ())
    states = [getattr(x, key, None) for x in layers for key in ("conv_states", "recurrent_states")]
    state_bytes = sum(x.nbytes for x in _tensors(states))
    chunk = (
        next(filter(None, (getattr(network.config, key, None) for key in _CHUNK_KEYS)), 1)
        if state_bytes
        else 1
    )
    state_heads = max((x.shape[1] for x in _tensors(states) if x.ndim == 4), default=0)
    adaptable = _adaptable(network, passes)
    network.structure = Structure(
        adaptable=frozenset(adaptable),
        writers=_writers(network, adaptable),
        final_norm=norms[-1] if norms else torch.nn.Identity(),
        position_bytes=max((kept - state_bytes) // len(text), network.width * network.dtype.itemsize),
        state_bytes=state_bytes,
        plain_head=bool(heads) and torch.equal(heads[-1].flatten(0, -2)[-1].float(), generated[-1]),
        chunk=chunk,
        chunk_bytes=5 * 4 * state_heads * chunk**2,  # about five float32 tensors of [heads, chunk, chunk]
    )
    used = {index: layer for index, layer in enumerate(layers) if any(_is_filled(x) for x in _tensors(layer))}
    return CacheSurvey(
        cache_name,
        has_attention=any(hasattr(layer, "keys") for layer in used.values()),
        only_attention=bool(used) and all(type(layer).__name__ in _KV_LAYERS for layer in used.values()),
        windows={index: getattr(layer, "sliding_window", None) for index, layer in used.items()},
    )


def padded_length(network: CausalLM) -> int:
    """Return the greatest width of a batch in which padding on the left may be harmless.

    The logits of a short text must confirm that, but they cannot show what this rules out.
    """
    config = network.config
    has_blocks = any("sparse" in kind for kind in getattr(config, "layer_types", None) or ())
    tables = sum(isinstance(part, torch.nn.Embedding) for part in network.module.get_decoder().modules())
    if has_blocks or (tables > 1 and "position_ids" not in network.arguments):
        return 0
    limits: list[int] = [int(x) - 1 for key in _COLUMN_KEYS if (x := getattr(config, key, None))]
    return min([network.context, *limits])


def generates_otherwise(name: str) -> UsageError:
    return UsageError(
        f"transformers would generate one thing with {name} and score another, because the model's cache "
        "does not do what its forward pass does. If its config.json has a window that such a model applies "
        "only in part, correct or remove sliding_window, layer_types and attention_chunk_size in a copy. "
        "Otherwise try another version of transformers."
    )


def _generate(network: CausalLM, prompt: list[int]) -> Any:
    module, ids = network.module, torch.tensor([prompt], device=network.device)
    settings = transformers.GenerationConfig(
        max_new_tokens=_REPLY, use_cache=True, output_logits=True, return_dict_in_generate=True
    )
    # `generate` would take stop tokens, penalties and the kind of cache from the model's own settings.
    shipped, module.generation_config = module.generation_config, settings
    try:
        return module.generate(ids, attention_mask=torch.ones_like(ids), generation_config=settings)
    finally:
        module.generation_config = shipped


def _watch(network: CausalLM, passes: list[_Pass], norms: list[torch.nn.Module], hooks: ExitStack) -> None:
    """Record each forward pass, and each call of a norm that lies outside the layers."""

    def begin(_: object, args: object, kwargs: dict[str, Any]) -> None:
        passes.append(_Pass(kwargs["input_ids"].shape[1], defaultdict(list)))

    def linear(name: str, _: object, inputs: tuple[Tensor, ...]) -> None:
        passes[-1].shapes[name].append(inputs[0].shape if inputs else torch.Size())

    def norm(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) == 1 and inputs[0].shape[-1] == network.width:
            norms.append(module)

    hooks.enter_context(network.module.register_forward_pre_hook(begin, with_kwargs=True))
    for name, one in network.linears.items():
        hooks.enter_context(one.module.register_forward_pre_hook(partial(linear, name)))
    for name, part in network.module.named_modules():
        if "Norm" in type(part).__name__ and network.layer_of(name) < 0:
            hooks.enter_context(part.register_forward_pre_hook(norm))


def _adaptable(network: CausalLM, passes: list[_Pass]) -> list[str]:
    """Return the linear modules that get all the tokens of every pass, in the order of their calls.

    An expert gets only some tokens. Other modules get cached ones too, or their weights are read directly.
    A weight that several layers share is left out too, since no layer's adapter could be merged into it.
    """
    users = Counter(id(linear.module.weight) for linear in network.linears.values())

    def gets_all(name: str, one: _Pass) -> bool:
        whole = (1, one.tokens), (one.tokens,)
        return name in one.shapes and all(shape[:-1] in whole for shape in one.shapes[name])

    own = (name for name in passes[0].shapes if users[id(network.linears[name].module.weight)] == 1)
    return [name for name in own if all(gets_all(name, one) for one in passes)]


def _writers(network: CausalLM, called: list[str]) -> frozenset[str]:
    """Return the linear modules that end a block, such as an attention, with the residual stream's width."""
    wide = [name for name in called if network.linears[name].outputs == network.width]
    return frozenset({name.rpartition(".")[0]: name for name in wide}.values())


def _tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in a cache, which may be any nest of lists, dicts and objects."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
    elif type(value).__module__.startswith("transformers.") and hasattr(value, "__dict__"):
        yield from _tensors(vars(value))


def _is_filled(tensor: Tensor) -> bool:
    return tensor.numel() > 1
