"""Quicker matrix products for float32 linear modules on a CPU.

The kind of CPU decides, and never a timing: each way rounds differently, and a run must repeat.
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
    """For a few rows MKL is up to twice as quick with the weight on the left."""
    if not 2 <= inputs.shape[:-1].numel() <= 128:
        return linear(inputs, module.weight, module.bias)
    outputs = (module.weight @ inputs.flatten(0, -2).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if module.bias is None else outputs.add_(module.bias)


class _Frozen(torch.autograd.Function):
    """With PyTorch's own oneDNN tensors, the backward pass would keep a copy of every input and output."""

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
    """On an AMD CPU with AVX-512, oneDNN is about twice as quick as MKL."""
    if module.weight.requires_grad or not inputs.numel():
        return linear(inputs, module.weight, module.bias)
    product = _Frozen.apply if inputs.requires_grad else _product
    outputs = product(inputs.flatten(0, -2), module.weight).view(*inputs.shape[:-1], -1)
    return outputs if module.bias is None else outputs + module.bias


def quickest() -> Product | None:
    amd = "AMD" in cpu_name() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if amd and torch.backends.mkldnn.is_available():
        # oneDNN compiles for each shape, and nearly every pass has new ones. The default 1,024 hold 500 MB.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
        return by_onednn
    return weight_first if torch.backends.mkl.is_available() else None


def quicken(model: Any) -> None:
    if (model.device.type, model.dtype) == ("cpu", torch.float32) and (product := quickest()):
        for part in model.modules():
            if type(part) is torch.nn.Linear and not quantization.is_quantized(part.weight):
                part.forward = MethodType(product, part)  # type: ignore[method-assign]
