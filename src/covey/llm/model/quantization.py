"""Linear modules whose weights are integer codes with scales, in torchao's formats and on its kernels."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from covey.errors import UsageError

Format = Literal["int8", "int4"]
FORMATS: tuple[Format, ...] = ("int8", "int4")
RANGES = {"int8": (-128, 127), "int4": (-8, 7)}
SCALE = "_scale"  # the suffix for a weight's scales; the plain name stands for its codes
_GROUP = 32  # the inputs that share a scale in int4; in int8, a whole row shares one


def config(form: Format) -> Any:
    from torchao import quantization as ao

    if form == "int8":
        return ao.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
    # Only this int4 format runs on a CPU and can be saved by transformers. It stores one code per byte.
    return ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(_GROUP))  # type: ignore[attr-defined]


def stored(name: str, settings: Any) -> Format | None:
    """Return a saved model's format, given the `quantization_config` of its config."""
    if not settings:
        return None
    if settings.get("quant_method") == "torchao":
        from transformers import TorchAoConfig

        for form in FORMATS:
            if settings["quant_type"] == TorchAoConfig(config(form)).to_dict()["quant_type"]:
                return form
    raise UsageError(
        f"{name} is quantized in a format that Covey cannot run. Use its unquantized original, with "
        'model.quantize = "int8" or "int4".'
    )


def check(modules: Mapping[str, Any], form: Format, model: str) -> None:
    for name, module in modules.items():
        if not isinstance(module, torch.nn.Linear):
            problem = f"it is a {type(module).__name__}, not a Linear. Use a model of another type, or no"
        elif form == "int4" and module.in_features % _GROUP:
            problem = f'its {module.in_features} inputs are not a multiple of {_GROUP}. Use "int8" as'
        else:
            continue
        raise UsageError(f"{name} of {model} cannot be quantized to {form}: {problem} model.quantize.")


def quantize(module: torch.nn.Module, form: Format) -> None:
    from torchao.quantization import quantize_

    quantize_(module, config(form))


def is_quantized(weight: Tensor) -> bool:
    return hasattr(weight, "qdata")


def parts(name: str, weight: Any) -> dict[str, Tensor]:
    """Return the plain tensors that training may replace: the weight itself, or its codes and scales."""
    return {name: weight.qdata, name + SCALE: weight.scale} if is_quantized(weight) else {name: weight}


def nbytes(weight: Any) -> int:
    inner = [getattr(weight, x) for x in weight.__tensor_flatten__()[0]] if is_quantized(weight) else [weight]
    return sum(x.nbytes for x in inner)


def encoded(name: str, weight: Tensor, form: Format, dtype: torch.dtype) -> dict[str, Tensor]:
    module = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight.to(dtype), requires_grad=False)
    quantize(module, form)
    return parts(name, module.weight)


def decoded(codes: Tensor, scale: Tensor) -> Tensor:
    """Dequantize codes. Both formats are symmetric, so there is no zero point."""
    return codes * levels(codes, scale)


def added(codes: Tensor, scale: Tensor, change: Tensor, form: Format) -> Tensor:
    """Return the nearest codes to the weights plus `change`, on the same scales."""
    return (change / levels(codes, scale)).round_().add_(codes).clamp_(*RANGES[form]).to(codes.dtype)


def levels(codes: Tensor, scale: Tensor) -> Tensor:
    """Return the change in each weight that one level of its code makes."""
    return scale.float().repeat_interleave(codes.shape[1] // scale.shape[1], dim=1)
