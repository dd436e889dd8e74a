"""Faster matrix products for float32 linear modules on a CPU.

The kind of CPU chooses the product. A timing must not, because each product rounds differently and a run must
be reproducible.
"""

import os
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from covey.llm.model import quantization
from covey.run.provenance import cpu_name

Product = Callable[[torch.nn.Linear, Tensor], Tensor]


def weight_first(module: torch.nn.Linear, inputs: Tensor) -> Tensor:
    """Put the weight on the left, which makes MKL up to twice as fast for a few rows."""
    if not 2 <= inputs.shape[:-1].numel() <= 128:
        return linear(inputs, module.weight, module.bias)
    outputs = (module.weight @ inputs.flatten(0, -2).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if module.bias is None else outputs.add_(module.bias)


class _FrozenLinear(torch.autograd.Function):
    """Saves only the weight. PyTorch's oneDNN tensors would keep a copy of every input and output."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _product(gradient, context.saved_tensors[0].T), None


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return outputs


def by_onednn(module: torch.nn.Linear, inputs: Tensor) -> Tensor:
    """Use oneDNN, which is about twice as fast as MKL on an AMD CPU with AVX-512."""
    if module.weight.requires_grad or not inputs.numel():
        return linear(inputs, module.weight, module.bias)
    product = _FrozenLinear.apply if inputs.requires_grad else _product
    outputs = product(inputs.flatten(0, -2), module.weight).view(*inputs.shape[:-1], -1)
    return outputs if module.bias is None else outputs + module.bias


def fastest() -> Product | None:
    amd = "AMD" in cpu_name() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if amd and torch.backends.mkldnn.is_available():
        # oneDNN compiles a kernel for each shape, and nearly every pass has new shapes. The default cache of
        # 1,024 kernels takes 500 MB.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
        return by_onednn
    return weight_first if torch.backends.mkl.is_available() else None


def install(model: Any) -> None:
    if (model.device.type, model.dtype) == ("cpu", torch.float32) and (product := fastest()):
        for part in model.modules():
            if type(part) is torch.nn.Linear and not quantization.is_quantized(part.weight):
                part.forward = MethodType(product, part)  # type: ignore[method-assign]
