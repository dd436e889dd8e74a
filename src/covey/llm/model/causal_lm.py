"""A transformers causal language model in memory: its layers, linear modules and current weights."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from covey.errors import UsageError, suggest
from covey.llm.model import cpu_matmul, quantization
from covey.llm.model.rope import Rope

_WRITERS = ("o_proj", "down_proj", "c_proj")


class Linear(NamedTuple):
    module: torch.nn.Module
    inputs: int
    outputs: int
    transposed: bool  # GPT-2 stores [inputs, outputs]


class CausalLM:
    """Wraps a transformers model. An *outline* is one on the meta device, with shapes but no weights."""

    def __init__(self, module: Any) -> None:
        self.module = module.eval().requires_grad_(False)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self._config = module.config.get_text_config()
        self.context: int = self._config.max_position_embeddings
        self.vocabulary: int = self._config.vocab_size
        decoder = module.get_decoder()
        self.layers: torch.nn.ModuleList = decoder.h if hasattr(decoder, "h") else decoder.layers
        self._final_norm = decoder.ln_f if hasattr(decoder, "ln_f") else decoder.norm
        self.rope = Rope(decoder, self._config)
        self._prefix = next(f"{name}." for name, part in module.named_modules() if part is self.layers)
        self.linears: dict[str, Linear] = {}
        for name, part in self.layers.named_modules():
            if isinstance(part, torch.nn.Linear):
                self.linears[self._prefix + name] = Linear(part, part.in_features, part.out_features, False)
            elif isinstance(part, Conv1D):
                self.linears[self._prefix + name] = Linear(part, part.nx, part.nf, True)
        cpu_matmul.install(module)
        # Keep only the weights that text passes through, which excludes a vision tower's.
        used = set(map(id, [*decoder.parameters(), *module.get_output_embeddings().parameters()]))
        self.parameters: dict[str, Tensor] = {}
        for name, weight in module.named_parameters():
            self.parameters |= quantization.parts(name, weight) if id(weight) in used else {}
        self._base_weights: dict[str, Tensor] = {}  # the originals of the weights that `set_weights` replaced

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Use these weights in place of the base model's. Tensors are swapped, so no rounding builds up."""
        for name in self._base_weights.keys() - weights.keys():
            self.parameters[name].data = self._base_weights.pop(name).to(self.device)
        for name, weight in weights.items():
            if name not in self._base_weights:
                self._base_weights[name] = self.parameters[name].data.cpu()
            self.parameters[name].data = weight.to(self.device, self.parameters[name].dtype)

    def base(self, name: str) -> Tensor:
        """Return the base model's own tensor, even while `set_weights` has replaced it."""
        return self._base_weights.get(name, self.parameters[name].data)

    def layer_of(self, name: str) -> int:
        """Return the layer of a module or a weight, or -1 if it lies outside the layers."""
        return int(name.removeprefix(self._prefix).partition(".")[0]) if name.startswith(self._prefix) else -1

    @staticmethod
    def writes(name: str) -> bool:
        """Whether a linear module ends an attention or an MLP, and so adds to the residual stream."""
        return name.rpartition(".")[2] in _WRITERS

    def token_directions(self, tokens: Sequence[int]) -> Tensor:
        """Return, for each token, the gradient of its logit in the residual stream, up to a common factor."""
        rows = self.module.get_output_embeddings().weight[list(tokens)]
        # The norm applies its own weight, whichever way it stores that. Its division by the size is undone.
        directions: Tensor = self._final_norm(rows).float() * rows.float().norm(dim=1, keepdim=True)
        return directions.cpu().nan_to_num(0, 0, 0)

    def choose_layers(self, layers: int | Sequence[int] | None) -> set[int]:
        count = len(self.layers)
        if isinstance(layers, int):
            if layers > count:
                raise UsageError(f"method.layers = {layers}, but the model has only {count}. Use fewer.")
            return set(range(count - layers, count))
        for layer in layers or ():
            if not -count <= layer < count:
                raise UsageError(f"method.layers names layer {layer}, but the model's are 0 to {count - 1}.")
        return {layer % count for layer in layers or range(count)}

    def choose_linears(self, targets: Sequence[str] | None, layers: int | Sequence[int] | None) -> list[str]:
        """Return the chosen linear modules' names. As in PEFT, a target matches the end of a name."""
        chosen = self.choose_layers(layers)
        names = [name for name in self.linears if self.layer_of(name) in chosen]
        if targets is None or tuple(targets) == ("all-linear",):
            return names
        matches = {
            target: {name for name in names if f".{name}".endswith(f".{target}")} for target in targets
        }
        for target, found in matches.items():
            if not found:
                known = dict.fromkeys(name.rpartition(".")[2] for name in names)
                raise UsageError(
                    f'method.targets names "{target}", which is no linear module of the searched layers. '
                    f"{suggest(target, known)}"
                )
        wanted = set(itertools.chain(*matches.values()))
        return [name for name in names if name in wanted]

    def bytes(self) -> int:
        return sum(map(quantization.nbytes, self.module.parameters()))

    def token_bytes(self) -> int:
        """Estimate the memory that a pass with gradients keeps for each token."""
        widths = sum(linear.inputs + linear.outputs for linear in self.linears.values())
        return 2 * widths * self.dtype.itemsize + 16 * self.vocabulary

    def row_bytes(self, length: int) -> int:
        """Estimate one sequence's memory: its keys and values, and its logits during sampling."""
        config = self._config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return int(
            2 * (len(self.layers) + 2) * heads * width * length * self.dtype.itemsize + 16 * config.vocab_size
        )
