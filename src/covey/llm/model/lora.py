"""One LoRA adapter, and PEFT's files for it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from covey.errors import UsageError
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.multi_lora import MultiLora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
_MERGE = "Merge it with PEFT's merge_and_unload, and name the result."
# These options change what an adapter computes, but do not show in the names of its weights.
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")


@dataclass(frozen=True)
class Lora:
    factors: Mapping[str, tuple[Tensor, Tensor]]  # down [rank, inputs] and up [rank, outputs], in float32
    alpha: float

    @property
    def rank(self) -> int:
        return len(next(iter(self.factors.values()))[0])

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapters(self, network: CausalLM) -> MultiLora:
        def placed(factor: Tensor) -> Tensor:
            return factor.to(network.device, network.dtype)[None]

        factors = {name: (placed(down), placed(up)) for name, (down, up) in self.factors.items()}
        return MultiLora(factors, self.scale)

    def check_fit(self, network: CausalLM, origin: str) -> None:
        for name, (down, up) in self.factors.items():
            linear = network.linears.get(name)
            if not linear or (down.shape, up.shape) != (
                (self.rank, linear.inputs),
                (self.rank, linear.outputs),
            ):
                raise UsageError(
                    f"The adapter of {origin} does not fit its base model, whose layers have no linear "
                    f"module {name} of that size. {_MERGE}"
                )

    def tensors(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """Return the factors with PEFT's names and shapes."""
        tensors = {}
        for name, (down, up) in self.factors.items():
            tensors[_PREFIX + name + _DOWN], tensors[_PREFIX + name + _UP] = down, up.T
        # Copy the factors, because they may be views of one vector.
        return {key: x.to(device, copy=True).contiguous() for key, x in tensors.items()}

    def save(self, file: Path) -> None:
        save_file(self.tensors(), file, metadata={"format": "pt"})

    @classmethod
    def load(cls, file: Path, alpha: float) -> Self:
        try:
            tensors = {key: x.to(torch.float32, copy=True) for key, x in load_file(file).items()}
        except (SafetensorError, OSError) as error:
            raise UsageError(f"Cannot read {file}: {error}. Fetch or save it again.") from None
        factors = {}
        for key in [key for key in tensors if key.startswith(_PREFIX) and key.endswith(_DOWN)]:
            name = key.removeprefix(_PREFIX).removesuffix(_DOWN)
            if (up := tensors.pop(_PREFIX + name + _UP, None)) is not None:
                factors[name] = tensors.pop(key), up.T.contiguous()
        if tensors or not factors:
            raise UsageError(
                f"{file} holds {next(iter(tensors), 'nothing')}, where a plain LoRA adapter has only pairs "
                f"of {_PREFIX}MODULE{_DOWN} and {_UP}. {_MERGE}"
            )
        return cls(factors, alpha)


def read_config(file: Path) -> tuple[str, str | None, float]:
    """Return a PEFT adapter's base model, that model's revision, and the adapter's effective alpha."""
    try:
        config: dict[str, Any] = json.loads(file.read_bytes())
        variant = next((key for key in _VARIANTS if config.get(key)), None)
        if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            variant = config["init_lora_weights"]  # PEFT changes the base weights as it loads these
        if config["peft_type"] != "LORA" or variant:
            raise UsageError(
                f"{file} is not of a plain LoRA adapter ({variant or config['peft_type']}). {_MERGE}"
            )
        alpha = config["lora_alpha"] * (math.sqrt(config["r"]) if config.get("use_rslora") else 1)
        base = config["base_model_name_or_path"]
        return (
            str(Path(base).resolve()) if Path(base).is_dir() else base,
            config.get("revision"),
            float(alpha),
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(
            f"{file} must be JSON with peft_type, r, lora_alpha and base_model_name_or_path. Save it again."
        ) from None
