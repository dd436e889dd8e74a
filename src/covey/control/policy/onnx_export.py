"""Exporting a policy as one ONNX graph, from the raw observation to the action.

The graph mirrors `Policy.step`, so a change to one needs the same change to the other.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from covey.control.envs.forced import FORCED
from covey.control.envs.spaces import Space
from covey.control.policy.conv import Conv
from covey.control.policy.custom import FEATURES, OUTPUTS, WEIGHTS, CustomNetwork
from covey.control.policy.heads import Binary, Choice, Head
from covey.control.policy.mlp import Activation, Mlp
from covey.control.policy.policy import FAR, Policy
from covey.control.policy.recurrent import Recurrent

log = logging.getLogger(__name__)

# Any runtime since 2022 reads these versions. The library's defaults can be newer than every released
# runtime.
OPSET, IR_VERSION = 17, 8
# This many standard deviations from zero, float32 rounds an input by over an eighth of a standard deviation.
_BEYOND_FLOAT32 = 2.0**21


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.opsets, self.ir_version = [helper.make_opsetid("", OPSET)], IR_VERSION

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node whose inputs are names or constant arrays, and return the name of its output."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def columns(self, x: str, start: int, stop: int, step: int = 1) -> str:
        return self.add("Slice", x, [start], [stop], [1], [step])

    def name(self, name: str, value: Any) -> None:
        self.add("Identity", value)
        self.nodes[-1].output[0] = name

    def inline(self, model: onnx.ModelProto, inputs: dict[str, Any]) -> None:
        """Add a model's nodes under their own names, and adopt its opsets, which are newer."""
        for name, value in inputs.items():
            self.name(name, value)
        self.nodes += model.graph.node
        self.constants += model.graph.initializer
        self.opsets, self.ir_version = list(model.opset_import), model.ir_version

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def to_onnx(policy: Policy) -> bytes:
    architecture, graph, precision = policy.architecture, _Graph(), _input_type(policy)
    observations, actions, size = architecture.observations, architecture.actions, architecture.state_size
    x, next_state = _features(graph, observations), list[str]()
    if architecture.history > 1:
        x, next_state = _stacked(graph, policy, x)
    x = _standardized(graph, policy, x)
    if isinstance(policy.network, Recurrent):
        memory = graph.add(
            "Cast", graph.columns("state", size - architecture.memory, size), to=TensorProto.FLOAT
        )
        cell = policy.network.layers(policy.weights)[0]
        memory = graph.add("Tanh", _dense(graph, graph.add("Concat", x, memory, axis=1), *cell))
        x = graph.add("Concat", x, memory, axis=1)
        next_state.append(graph.add("Cast", memory, to=precision))
    x = _masked(graph, policy, _network(graph, policy, x))
    x = graph.add("Cast", _actions(graph, policy.head, x), to=_type(actions.dtype))
    graph.name("action", graph.add("Reshape", x, [-1, *actions.shape]))

    def port(name: str, kind: int, *shape: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, ["batch", *shape])

    shape = (observations.features,) if observations.children else observations.shape
    inputs = [port("observation", precision, *shape)]
    outputs = [port("action", _type(actions.dtype), *actions.shape)]
    if size:
        graph.name("next_state", graph.add("Concat", *next_state, axis=1))
        inputs.append(port("state", precision, size))
        outputs.append(port("next_state", precision, size))
    if architecture.mask:
        inputs.append(port("action_mask", TensorProto.BOOL, architecture.mask))
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        opset_imports=graph.opsets,
        ir_version=graph.ir_version,
        producer_name="covey",
        doc_string=repr(policy),
    )
    helper.set_model_props(model, {key: json.dumps(x) for key, x in architecture.deployment if x})
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())


def _stacked(graph: _Graph, policy: Policy, latest: str) -> tuple[str, list[str]]:
    """Return the observations of the history, and the first parts of the next state."""
    size, inputs = policy.layout.observations.features, policy.layout.inputs
    begun = graph.add("Cast", graph.columns("state", 0, 1), to=TensorProto.BOOL)
    first = graph.add("Tile", latest, [1, policy.layout.history - 1])
    earlier = graph.add("Where", begun, graph.columns("state", 1, 1 + inputs - size), first)
    x = graph.add("Concat", earlier, latest, axis=1)
    one = graph.add("CastLike", graph.add("Or", begun, np.True_), latest)
    return x, [one, graph.columns(x, size, inputs)]


def _standardized(graph: _Graph, policy: Policy, x: str) -> str:
    if not policy.architecture.normalize:
        return x
    offset, scale, exact = (array[: policy.layout.inputs] for array in (*policy.standardizer, policy.offset))
    if policy.distance > FAR:
        x = graph.add("Sub", graph.add("Cast", x, to=TensorProto.DOUBLE), exact)
        x = graph.add("Cast", x, to=TensorProto.FLOAT)
    else:
        x = graph.add("Sub", x, offset)
    return _clipped(graph, graph.add("Mul", x, scale), policy.architecture.obs_clip)


def _masked(graph: _Graph, policy: Policy, outputs: str) -> str:
    if not (size := policy.layout.mask):
        return outputs
    if not isinstance(policy.head, Binary):
        return graph.add("Where", "action_mask", outputs, np.float32(-FORCED))
    off, on = (graph.columns("action_mask", start, size, 2) for start in (0, 1))
    return graph.add("Where", on, graph.add("Where", off, outputs, np.float32(FORCED)), np.float32(-FORCED))


def _input_type(policy: Policy) -> int:
    distance = abs(policy.offset * policy.standardizer[1])[: policy.layout.inputs].max()
    if distance <= _BEYOND_FLOAT32 or not policy.architecture.double:
        return TensorProto.FLOAT
    log.warning(
        "The exported policy takes its observation as float64, because a feature lies "
        f"{distance:.2g} standard deviations from zero, where float32 would blur it."
    )
    return TensorProto.DOUBLE


def _features(graph: _Graph, space: Space) -> str:
    if not space.counts:  # a Tuple or Dict arrives flattened already
        return graph.add("Reshape", "observation", [-1, space.features])
    x = graph.add("Reshape", "observation", [-1, space.elements])
    elements, categories = space.categories()
    x = graph.add("Gather", x, elements, axis=1)
    return graph.add("Cast", graph.add("Equal", x, categories.astype(np.float32)), to=TensorProto.FLOAT)


def _network(graph: _Graph, policy: Policy, x: str) -> str:
    network = policy.network
    if isinstance(network, CustomNetwork):
        graph.inline(onnx.load_from_string(network.graph), {FEATURES: x, WEIGHTS: policy.weights})
        return OUTPUTS
    if isinstance(network, Conv):
        (layers,) = network.layers(policy.weights[None])
        x, layers = _convolutions(graph, network, layers, x), layers[len(network.convolutions) :]
    elif isinstance(network, Recurrent):
        network, layers = network.mlp, network.layers(policy.weights)[1:]
    else:
        layers = network.layers(policy.weights)
    direct = None
    if isinstance(network, Mlp) and (cut := network.skip_from):
        matrix, bias = layers[0]
        direct = _dense(graph, x, matrix[:, cut:], None if bias is None else bias[cut:])
        layers[0] = matrix[:, :cut], None if bias is None else bias[:cut]
    for depth, (matrix, bias) in enumerate(layers):
        x = _dense(graph, _activated(graph, policy.architecture.activation, x) if depth else x, matrix, bias)
    return _clipped(graph, graph.add("Add", x, direct) if direct else x, policy.architecture.output_clip)


def _activated(graph: _Graph, activation: Activation, x: str) -> str:
    if activation == "silu":
        return graph.add("Mul", x, graph.add("Sigmoid", x))
    return graph.add(activation.title().replace("_", ""), x)  # ONNX's default constants are PyTorch's


def _clipped(graph: _Graph, x: str, limit: float) -> str:
    return graph.add("Clip", x, np.float32(-limit), np.float32(limit)) if limit else x


def _dense(graph: _Graph, x: str, matrix: Any, bias: Any) -> str:
    x = graph.add("MatMul", x, matrix)
    return x if bias is None else graph.add("Add", x, bias)


def _convolutions(graph: _Graph, network: Conv, layers: Sequence[Any], x: str) -> str:
    """Add the convolutions. ONNX puts channels first, and the dense layers expect them last."""
    image = network.convolutions[0].source
    x = graph.add("Transpose", graph.add("Reshape", x, [-1, *image]), perm=[0, 1, 4, 2, 3])
    x = graph.add("Reshape", x, [-1, image.planes * image.channels, image.height, image.width])
    for (source, filters, side, stride), (matrix, bias) in zip(network.convolutions, layers, strict=False):
        kernel = matrix.reshape(source.planes, side, side, source.channels, filters).transpose(4, 0, 3, 1, 2)
        x = graph.add("Conv", x, kernel.reshape(filters, -1, side, side), bias, strides=[stride, stride])
        x = graph.add("Relu", x)
    return graph.add("Flatten", graph.add("Transpose", x, perm=[0, 2, 3, 1]))


def _actions(graph: _Graph, head: Head, outputs: str) -> str:
    if isinstance(head, Binary):
        return graph.add("Greater", outputs, np.float32(0))
    if isinstance(head, Choice):
        picked = graph.add("ArgMax", graph.add("Gather", outputs, head.columns, axis=1), axis=2, keepdims=0)
        return graph.add("Gather", head.values, graph.add("Add", picked, head.firsts))
    if head.squash:
        outputs = graph.add("Where", head.bounded, graph.add("Tanh", outputs), outputs)
    x = graph.add("Cast", outputs, to=_type(head.precision))
    x = graph.add("Add", graph.add("Mul", x, head.scale), head.centre)
    if head.integer:
        x = graph.add("Round", x)
    return graph.add("Min", graph.add("Max", x, head.low), head.high)


def _type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
