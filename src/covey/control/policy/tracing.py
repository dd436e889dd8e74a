"""Tracing the user's network to an ONNX graph, and checking that the two agree."""

import numpy as np
from numpy.typing import NDArray

from covey.control.policy.custom import BATCH, FEATURES, OUTPUTS, WEIGHTS, CustomNetwork, NetworkCode

_ROWS = 7  # in the trial batch
_TOLERANCE = 1e-3  # of the largest output


def trace(code: NetworkCode) -> bytes:
    """Return a serialised graph from the features [batch, inputs] and the flat weights to the outputs."""
    weights, x = _inputs(code)
    # Run the code in NumPy first, where a simple mistake gets a simple message.
    code(weights, x)

    import ndonnx  # imported late, because the import takes a second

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
    """Return whether the user's code computes the same outputs as the graph."""
    weights, x = _inputs(network.code)
    if weights.size != network.size:
        return False
    with np.errstate(all="ignore"):  # the inputs may lie outside what the network is meant for
        traced, plain = network(network.layers(weights[None]), x), network.code(weights, x)
    largest = abs(plain[np.isfinite(plain)]).max(initial=0)
    return traced.shape == plain.shape and np.allclose(traced, plain, 0, _TOLERANCE * largest, equal_nan=True)


def _inputs(code: NetworkCode) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return trial weights and features. The weights get noise, since a zero layer would hide differences."""
    rng = np.random.default_rng(0)
    weights = code.init(rng)
    noise = 0.05 * rng.standard_normal(weights.size, np.float32)
    return weights + noise, rng.standard_normal((_ROWS, code.inputs), np.float32)
