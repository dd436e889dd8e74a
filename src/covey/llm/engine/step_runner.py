"""Runs a round of decode steps in the quickest way that gives the plain step's results."""

import logging
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from covey.llm.engine.decode_step import LOG_PROB, DecodeStep, Rows, Variant
from covey.llm.model import hub
from covey.llm.model.attention import KERNELS
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.multi_lora import MultiLora
from covey.llm.model.paged_attention import PagedLayer
from covey.system import memory

# What rounding may change in the median row's log-probability. A wrong step changes it by about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
# PyTorch's own limit is 8 for the whole process, and each run compiles the step a few times.
_COMPILATIONS = 256

log = logging.getLogger(__name__)


class Mode(NamedTuple):
    flash: bool = False
    compiled: bool = False
    captured: bool = False

    def __str__(self) -> str:
        return ", ".join(name for name, is_on in self._asdict().items() if is_on) or "plain"


class Inputs(NamedTuple):
    """The tensors of a step that stay the same for a whole call of the engine."""

    layers: list[PagedLayer]
    adapters: MultiLora | None
    stops: Tensor


def modes_for(network: CausalLM) -> list[Mode]:
    """Return the ways to run a step on the model's device, from the quickest."""
    if network.device.type != "cuda":
        return [Mode()]
    flash = [False] if network.dtype == torch.float32 else [True, False]
    return [Mode(a, c, b) for a, b, c in product(flash, [True, False], [True, False])]


class StepRunner:
    def __init__(self, network: CausalLM, modes: list[Mode]) -> None:
        """`modes` are tried in order, and the last must be the plain one."""
        self._network, self.modes, self._step = network, modes, DecodeStep(network)
        self._compiled: Callable[..., None] | None = None
        self._checked: set[object] = set()
        self._graphs: dict[object, tuple[Rows, Callable[[], None]]] = {}
        self._pool: list[torch.cuda.CUDAGraph] = []

    def release(self) -> None:
        """Drop the captured graphs, which point into the tensors of the last `Inputs` and the weights."""
        self._graphs.clear()
        self._pool.clear()

    def run(self, rows: Rows, inputs: Inputs, variant: Variant, steps: int) -> Tensor:
        """Take some steps from `rows`, which is on the CPU, and return the results there."""
        adapters = inputs.adapters
        kind = variant, adapters and (*adapters.factors, *adapters.noise, *adapters.differing())
        with torch.inference_mode(), sdpa_kernel(KERNELS), hub.quiet():
            if kind not in self._checked:
                self._check(rows, inputs, variant)
                self._checked.add(kind)
            try:
                return self._round(self.modes[0], rows, inputs, variant, steps)
            except Exception as error:  # a new shape may compile or be captured anew, and that can fail too
                if memory.ran_out(error) or len(self.modes) == 1:
                    raise
            self._check(rows, inputs, variant)
            return self._round(self.modes[0], rows, inputs, variant, steps)

    def _check(self, rows: Rows, inputs: Inputs, variant: Variant) -> None:
        """Drop the modes that fail on this batch. A step can be repeated, since it writes the same keys."""
        if len(self.modes) == 1:
            return
        live, best = rows.left > 0, self.modes[0]
        expected, cause = self._round(Mode(), rows, inputs, variant, 1)[live, 0, LOG_PROB], ""
        while len(self.modes) > 1:
            try:
                found = self._round(self.modes[0], rows, inputs, variant, 1)[live, 0, LOG_PROB]
                errors = (found - expected).abs().nan_to_num(torch.inf).where(expected.isfinite(), 0)
                if errors.quantile(0.5, interpolation="higher") <= _TOLERANCE[self._network.dtype]:
                    break
                cause = cause or "its results differ from the plain step's"
            except Exception as error:  # a compiler, a kernel and a capture each fail in their own ways
                if memory.ran_out(error):
                    raise
                cause = cause or f"{type(error).__name__}: {str(error).strip()[:200]}"
            self.release()
            del self.modes[0]
        if cause:
            log.warning(
                f"The decode step is {self.modes[0]}, which is slower than {best}. That failed: {cause}"
            )

    def _round(self, mode: Mode, rows: Rows, inputs: Inputs, variant: Variant, steps: int) -> Tensor:
        key = mode, variant, rows.table.shape
        if key in self._graphs:
            placed, step = self._graphs[key]
        else:
            placed = Rows(*(torch.empty(x.shape, dtype=x.dtype, device=self._network.device) for x in rows))
            step = partial(self._function(mode, placed), placed, *inputs, variant._replace(flash=mode.flash))
            if mode.captured:
                _upload(rows, placed)
                step = capture(step, self._network.device, self._pool)
                self._graphs[key] = placed, step
        _upload(rows, placed)
        for _ in range(steps):
            step()
        return placed.results.cpu()

    def _function(self, mode: Mode, placed: Rows) -> Callable[..., None]:
        if not mode.compiled:
            return self._step
        # One compilation then serves every bucket.
        for tensor in placed:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        torch._dynamo.maybe_mark_dynamic(placed.table, 1)
        if not self._compiled:
            compiled = torch.compile(self._step.__call__, fullgraph=True)
            self._compiled = torch._dynamo.config.patch(recompile_limit=_COMPILATIONS)(compiled)
        return self._compiled


def capture(
    step: Callable[[], None], device: torch.device, pool: list[torch.cuda.CUDAGraph]
) -> Callable[[], None]:
    """Record a step's kernels as a CUDA graph. It runs once first, to compile and to choose its kernels.

    The graphs in `pool` never run at once and keep no results of their own, so they share their memory.
    """
    with torch.cuda.device(device):
        stream, graph = _capture_stream(device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(
            graph, pool[0].pool() if pool else None, stream=stream, capture_error_mode="thread_local"
        ):
            step()
    pool.append(graph)
    return graph.replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs share memory only if one stream captures them all. Each stream also gets a cuBLAS workspace."""
    return torch.cuda.Stream(device)


def _upload(rows: Rows, placed: Rows) -> None:
    for source, target in zip(rows[:-1], placed[:-1], strict=True):  # the results are only written
        target.copy_(source, non_blocking=True)
