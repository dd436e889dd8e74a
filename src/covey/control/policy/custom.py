"""A network of the user's: a class written against the array API, and the ONNX graph traced from it.

The host runs only the graph, which is saved with the model. A saved policy can therefore act, be evaluated
and be exported without the user's code, and an export computes exactly what was trained. JAX runs the class
itself.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey import usercode
from covey.control.policy.network import Rowwise
from covey.errors import UsageError
from covey.reference import Reference

FEATURES, WEIGHTS, OUTPUTS, BATCH = "features", "weights", "outputs", "batch"  # names in the graph

_ARRAY_API_ADVICE = (
    "\nUse only the array API standard: operators, and functions of xp = x.__array_namespace__(), such as "
    "xp.tanh(x) and xp.reshape(x, (-1, 4)). Do not call NumPy on x, branch on its values, read the size of "
    "its batch, or assign to its elements."
)


class NetworkCode:
    """The user's network class, which is imported and instantiated on first use."""

    def __init__(self, name: str, inputs: int, outputs: int, args: Mapping[str, Any]) -> None:
        reference = Reference.parse(name)
        assert reference  # the recipe has checked its form
        self.name, self.inputs, self.outputs, self._args = name, inputs, outputs, args
        self.reference = reference

    def init(self, rng: np.random.Generator) -> NDArray[np.float32]:
        return np.concatenate([array.ravel() for array in self._arrays(rng).values()])

    def __call__(self, weights: Any, x: Any) -> Any:
        """Return the outputs for a batch under one flat set of weights, in any array library."""
        xp, arrays, start = x.__array_namespace__(), {}, 0
        for key, shape in self._shapes.items():
            arrays[key] = xp.reshape(weights[start : (start := start + math.prod(shape))], shape)
        with self.blamed(
            "raised" if xp is np else "cannot be traced:", "" if xp is np else _ARRAY_API_ADVICE
        ):
            outputs = self._network(arrays, x)
        found = getattr(outputs, "shape", None)
        if xp is np and found != (len(x), self.outputs):
            raise self.fault(
                f"returned {type(outputs).__name__ if found is None else f'shape {found}'} for x of shape "
                f"{x.shape}. Return an array [batch, outputs], here {(len(x), self.outputs)}."
            )
        with self.blamed("cannot be traced:", _ARRAY_API_ADVICE):
            return xp.astype(outputs, xp.float32)

    def fault(self, cause: str) -> UsageError:
        return UsageError(f'model.network = "{self.name}" {cause}')

    @contextmanager
    def blamed(self, verb: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise self.fault(f"{verb} {usercode.describe(error)}{advice}") from None

    def __getstate__(self) -> dict[str, Any]:
        # Workers run the graph, so they do not need the user's object.
        return {key: value for key, value in vars(self).items() if key != "_network"}

    @cached_property
    def _network(self) -> Any:
        if self.reference.is_object:
            self.reference.require("model.network")
        elif not self.reference.exists():
            raise self.fault(
                "names a file that does not exist. A path is relative to the recipe file or the command that "
                "holds it; if a model's file has moved, give its new place as model.network."
            )
        with self.blamed("could not be imported:"):
            make = self.reference.load()
        with self.blamed("could not be made:", "\nIt is called with (inputs, outputs, **model.args)."):
            network = make(self.inputs, self.outputs, **self._args)
        if not (callable(network) and callable(getattr(network, "init", None))):
            raise self.fault("is not a network. Give it the methods init(rng) and __call__(weights, x).")
        return network

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: array.shape for key, array in self._arrays(np.random.default_rng(0)).items()}

    def _arrays(self, rng: np.random.Generator) -> dict[str, NDArray[np.float32]]:
        with self.blamed("raised"):
            given = self._network.init(rng)
        try:
            arrays = {key: np.asarray(value, np.float32) for key, value in given.items()}
        except (AttributeError, TypeError, ValueError):
            arrays = {}
        if not (arrays and all(array.size and np.isfinite(array).all() for array in arrays.values())):
            raise self.fault(
                'has no usable weights. Its init must return a flat dict of finite arrays, as in {"w": w}.'
            )
        return arrays


class CustomNetwork(Rowwise):
    """The weights are the arrays that the user's `init` returns, flattened and joined in order."""

    def __init__(self, code: NetworkCode, graph: bytes) -> None:
        self.code, self.graph = code, graph

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return next(int(one.shape[0]) for one in _session(self.graph).get_inputs() if one.name == WEIGHTS)

    def init(self, rng: np.random.Generator) -> NDArray[np.float32]:
        return self.code.init(rng)

    def layers(self, weights: Any) -> list[Any]:
        return list(weights)

    def forward(self, layers: Any, x: Any) -> tuple[Any, Any]:
        """The user's hidden layers are not visible, so `x` stands in for the inputs of the last layer."""
        if not isinstance(x, np.ndarray):
            return self.code(layers, x), x
        # A copy is aligned in memory. The order of onnxruntime's sums, and so their bits, depend on the row's
        # address.
        return _session(self.graph).run([OUTPUTS], {FEATURES: x.copy(), WEIGHTS: layers})[0], x


@lru_cache(maxsize=8)
def _session(graph: bytes) -> Any:
    onnxruntime = import_module("onnxruntime")  # imported late, since no other network needs it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # errors are raised anyway
    options.add_free_dimension_override_by_name(BATCH, 1)
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
