"""Each CPU uses only one of the products, so both are checked here against PyTorch's own."""

import pytest
import torch

from covey.llm.model import cpu_matmul

ONEDNN = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize(
    "product", [cpu_matmul.weight_first, pytest.param(cpu_matmul.by_onednn, marks=ONEDNN)]
)
@pytest.mark.parametrize("tokens", [0, 1, 7, 200])
@pytest.mark.parametrize("trained", [(), ("inputs",), ("bias",), ("inputs", "weight", "bias")])
def test_a_product_and_its_gradients_are_those_of_a_linear_module(product, tokens, trained):
    torch.manual_seed(tokens)
    module = torch.nn.Linear(24, 40).requires_grad_(False)
    tensors = {"inputs": torch.randn(1, tokens, 24), **dict(module.named_parameters())}
    leaves = [tensors[name].requires_grad_() for name in trained]
    ours, theirs = product(module, tensors["inputs"]), module(tensors["inputs"])
    torch.testing.assert_close(ours, theirs)
    if leaves:
        slope = torch.randn_like(theirs)
        gradients = [torch.autograd.grad(x.mul_(2), leaves, slope) for x in (ours, theirs)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
