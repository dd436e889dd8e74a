"""Tracing the user's network to an ONNX graph, and checking that the two agree."""

import numpy as np
from numpy.typing import NDArray

from covey.control.policy.custom import BATCH, FEATURES, OUTPUTS, WEIGHTS, CustomNetwork, NetworkCode

_ROWS = 7  # of features
_TOLERANCE = 1e-3  # of the largest output


def trace(code: NetworkCode) -> bytes:
    """A graph from features [batch, inputs] and the flat weights to the outputs."""
    weights, x = _inputs(code)
    code(weights, x)  # in NumPy first, where a plain mistake gets a plain message

    import ndonnx  # only now: it takes a second

    inputs = {
        FEATURES: ndonnx.argument(shape=(BATCH, code.inputs), dtype=ndonnx.float32),
        WEIGHTS: ndonnx.argument(shape=weights.shape, dtype=ndonnx.float32),
    }
    with code.blamed("cannot be traced:"):
        model = ndonnx.build(inputs, {OUTPUTS: code(inputs[WEIGHTS], inputs[FEATURES])})
        network = CustomNetwork(code, model.SerializeToString())
        if agrees(network):
            return network.graph
    raise code.fault(
        "gives other outputs for a batch than its traced graph gives row by row. Make each row's outputs "
        "depend only on that row and the weights: no sums over axis 0, no random numbers, no state."
    )


def agrees(network: CustomNetwork) -> bool:
    """Whether the code computes what the graph does."""
    weights, x = _inputs(network.code)
    if weights.size != network.size:
        return False
    with np.errstate(all="ignore"):  # the inputs may lie outside what the network is meant for
        traced, plain = network(network.layers(weights[None]), x), network.code(weights, x)
    largest = abs(plain[np.isfinite(plain)]).max(initial=0)
    return traced.shape == plain.shape and np.allclose(traced, plain, 0, _TOLERANCE * largest, equal_nan=True)


def _inputs(code: NetworkCode) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Weights and features. The weights have noise, since a last layer of zeros would hide any difference."""
    rng = np.random.default_rng(0)
    weights = code.init(rng)
    noise = 0.05 * rng.standard_normal(weights.size, np.float32)
    return weights + noise, rng.standard_normal((_ROWS, code.inputs), np.float32)
