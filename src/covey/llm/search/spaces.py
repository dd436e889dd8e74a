"""The search spaces: a LoRA adapter, the weights with low-rank noise, or the weights with dense noise.

A space makes members from the model and the noise, and moves the model along a weighted sum of that noise.
Members never change the model's own tensors, so nothing has to be restored after they play.
"""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from covey import seeds
from covey.llm.engine.protocol import Members
from covey.llm.language_model import LanguageModel
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.lora import Lora
from covey.llm.model.multi_lora import MultiLora
from covey.llm.search.adapter_shape import AdapterShape, kaiming_uniform, searched_modules
from covey.llm.search.noise_table import NoiseTable, largest_noise
from covey.llm.search.seeded_adapters import FactorLayout, SeededAdapters
from covey.llm.settings.es import Adapted, LanguageMethod, LowRankEs
from covey.run.protocols import Arrays, Row

log = logging.getLogger(__name__)

Draws = Sequence[tuple[int, float]]  # (the index of a noise direction, the factor that multiplies it)


class SearchSpace(ABC):
    model: LanguageModel
    member_bytes: int | None  # the memory of each member in a batch; None if members cannot share a batch
    needs: Literal["floats", "codes"] | None = None  # what the base model's linear modules must hold

    def __init__(self, settings: LanguageMethod, network: CausalLM, model: LanguageModel, seed: int) -> None:
        self.model = _placed(model, network)
        self._network, self._seed = network, seed
        self._noise = NoiseTable(seed, network.device)

    @classmethod
    @abstractmethod
    def bytes(cls, settings: LanguageMethod, network: CausalLM) -> int:
        """Return the memory needed besides the base model and the batch. `network` may be an outline."""

    @abstractmethod
    def members(self, step: int, draws: Draws, sigma: float) -> Members:
        """Return the model plus sigma times each draw. The members are valid until the next call."""

    @abstractmethod
    def move(self, step: int, draws: Draws, sigma: float) -> Row | None:
        """Add the sum of the draws to the model, and return any metrics. `sigma` is what the members used."""

    def state(self) -> Arrays:
        return {}

    def restore(self, state: Arrays) -> None:  # noqa: B027  # most spaces hold nothing but the model
        """Restore what `state()` returned. The argument may also hold the trainer's keys."""


def _placed(model: LanguageModel, network: CausalLM) -> LanguageModel:
    return replace(model, weights={name: x.to(network.device) for name, x in model.weights.items()})


class _Factors:
    """Some linear modules' low-rank factors, as one vector for each member."""

    def __init__(self, names: list[str], rank: int, network: CausalLM) -> None:
        self.names, self.rank, self.layout = names, rank, FactorLayout.of(names, rank, network)
        self.size, self.downs = sum(self.layout.sizes), sum(self.layout.sizes[: len(names)])
        self.member_bytes, self.split = self.size * network.dtype.itemsize, self.layout.split
        self._batch = torch.empty(0, self.size, device=network.device, dtype=network.dtype)

    def batch(self, members: int) -> Tensor:
        """Return a buffer for the members' vectors, reused because allocating costs more than filling."""
        if len(self._batch) < members:
            self._batch = self._batch.new_empty(members, self.size)
        return self._batch[:members]


class LoraSpace(SearchSpace):
    """Searches both factors of a LoRA adapter."""

    def __init__(self, settings: Adapted, network: CausalLM, model: LanguageModel, seed: int) -> None:
        super().__init__(settings, network, model, seed)
        old, asked = model.adapter, AdapterShape.asked(settings, network)
        shape = AdapterShape.chosen(settings, network, old)
        self._factors, self._alpha = _Factors(shape.modules, shape.rank, network), shape.alpha
        self.member_bytes = self._factors.member_bytes
        if old and not shape.holds(old):
            log.warning(
                f"The adapter to start from has rank {old.rank} and alpha {old.alpha:g} on "
                f"{len(old.factors)} modules, and the recipe searches another. It is merged into the "
                "weights, so the export will be a whole model. To train it further instead, match "
                "method.rank, method.alpha, method.targets and method.layers."
            )
            self.model, old = _placed(self.model.merged(network), network), None
        vector = torch.zeros(self._factors.size)
        random = np.random.default_rng(seeds.entropy(seed, seeds.Stream.WEIGHTS))
        for name, (down, up) in self._factors.split(vector).items():
            if old and name in old.factors:
                down[: old.rank], up[: old.rank] = old.factors[name]
            if name in asked.modules:
                new = ~(down.any(1) | up.any(1))
                down[new] = kaiming_uniform(int(new.sum()), down.shape[1], random)
        self._set_vector(vector.to(network.device))

    @classmethod
    def bytes(cls, settings: LanguageMethod, network: CausalLM) -> int:
        return 12 * cls.size(settings, network)

    @staticmethod
    def size(settings: LanguageMethod, network: CausalLM) -> int:
        assert isinstance(settings, Adapted)
        shape = AdapterShape.asked(settings, network)
        return _Factors(shape.modules, shape.rank, network).size

    def add_to_ups(self, changes: Mapping[str, Tensor]) -> None:
        vector = self._vector.clone()
        factors = self._factors.split(vector)
        for name, change in changes.items():
            factors[name][1].add_(change.to(vector.device))
        self._set_vector(vector)

    def parameters(self) -> dict[str, Tensor]:
        """Return the tensors that a gradient optimizer updates in place."""
        return {"adapter": self._vector}

    def model_of(self, parameters: dict[str, Tensor]) -> LanguageModel:
        return replace(self.model, adapter=Lora(self._factors.split(parameters["adapter"]), self._alpha))

    def members(self, step: int, draws: Draws, sigma: float) -> Members:
        batch = self._factors.batch(len(draws))
        for vector, (direction, sign) in zip(batch, draws, strict=True):
            self._noise.add(self._vector, sign * sigma, (step, direction, 0), out=vector)
        return Members(
            self.model.weights, MultiLora(self._factors.split(batch), self._alpha / self._factors.rank)
        )

    def seeded(self, step: int, draws: Draws, sigma: float) -> Members:
        """Return the same members as `members`, for an engine that makes each one where it is used."""
        mean, scales = self._vector.cpu(), [(direction, sign * sigma) for direction, sign in draws]
        reach = float(mean.abs().max()) + abs(sigma) * largest_noise(self._seed)
        is_finite = reach < torch.finfo(self._network.dtype).max
        layout, dtype = self._factors.layout, self._network.dtype
        source = SeededAdapters(mean, layout, self._alpha, dtype, self._seed, step, scales, is_finite)
        return Members(self.model.weights, source=source)

    def move(self, step: int, draws: Draws, sigma: float) -> None:
        vector = self._vector.clone()
        for direction, factor in draws:
            self._noise.add(vector, factor, (step, direction, 0), out=vector)
        self._set_vector(vector)

    def _set_vector(self, vector: Tensor) -> None:
        self._vector = vector
        self.model = self.model_of(self.parameters())


class WeightSpace(SearchSpace):
    """Searches the weights themselves, which are kept in float32 whatever the forward pass uses."""

    needs: Literal["floats", "codes"] | None = "floats"

    def __init__(self, settings: LanguageMethod, network: CausalLM, model: LanguageModel, seed: int) -> None:
        super().__init__(settings, network, model.merged(network), seed)
        self._copied: set[str] = set()

    @staticmethod
    def _matrices(settings: LanguageMethod, network: CausalLM) -> list[str]:
        """Return the weight names of the linear modules that the recipe chooses."""
        return [f"{name}.weight" for name in searched_modules(settings, network)]

    def _writable(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Make these weights safe to change in place. Copying waits for an update, so step 0 saves none."""
        weights = dict(self.model.weights)
        for name in set(names) - self._copied:
            weight = self.model.weight(name, self._network)
            weights[name] = weight.to(self._network.device, torch.float32, copy=name not in weights)
            self._copied.add(name)
        self.model = replace(self.model, weights=weights)
        return weights


class LowRankSpace(WeightSpace):
    """Perturbs the weights with low-rank noise, so that members can share a batch as adapters do."""

    _CHUNK = 64  # the directions in one matrix product of the update

    def __init__(self, settings: LowRankEs, network: CausalLM, model: LanguageModel, seed: int) -> None:
        super().__init__(settings, network, model, seed)
        self._factors = self._layout(settings, network)
        self.member_bytes = self._factors.member_bytes

    @classmethod
    def bytes(cls, settings: LanguageMethod, network: CausalLM) -> int:
        assert isinstance(settings, LowRankEs)
        weights = sum(network.parameters[name].numel() for name in cls._matrices(settings, network))
        return 4 * (weights + min(cls._CHUNK, settings.population) * cls._layout(settings, network).size)

    @staticmethod
    def _layout(settings: LowRankEs, network: CausalLM) -> _Factors:
        return _Factors(searched_modules(settings, network), settings.rank, network)

    def members(self, step: int, draws: Draws, sigma: float) -> Members:
        factors = self._draw(step, draws, self._factors.batch(len(draws)))
        return Members(self.model.weights, MultiLora(factors, sigma / math.sqrt(self._factors.rank)))

    def move(self, step: int, draws: Draws, sigma: float) -> None:
        weights = self._writable(f"{name}.weight" for name in self._factors.names)
        for start in range(0, len(draws), self._CHUNK):
            chunk = draws[start : start + self._CHUNK]
            vectors = torch.empty(len(chunk), self._factors.size, device=self._network.device)
            for name, (down, up) in self._draw(step, chunk, vectors).items():
                left, right = (down, up) if self._network.linears[name].transposed else (up, down)
                weights[f"{name}.weight"].addmm_(
                    left.flatten(0, 1).T, right.flatten(0, 1), alpha=1 / math.sqrt(self._factors.rank)
                )

    def _draw(self, step: int, draws: Draws, vectors: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        for vector, (direction, factor) in zip(vectors, draws, strict=True):
            # Only one side gets the factor. With it on both, the members of a mirrored pair would be equal.
            self._noise.add(None, 1.0, (step, direction, 0), out=vector[: self._factors.downs])
            self._noise.add(None, factor, (step, direction, 1), out=vector[self._factors.downs :])
        return self._factors.split(vectors)


class FullSpace(WeightSpace):
    """Perturbs the weights with dense noise, so each member needs a batch of its own."""

    member_bytes = None

    def __init__(self, settings: LanguageMethod, network: CausalLM, model: LanguageModel, seed: int) -> None:
        super().__init__(settings, network, model, seed)
        self._names = self._searched(settings, network)

    @cached_property
    def _member(self) -> dict[str, Tensor]:
        return {name: torch.empty_like(self._network.parameters[name]) for name in self._names}

    @classmethod
    def bytes(cls, settings: LanguageMethod, network: CausalLM) -> int:
        return (4 + network.dtype.itemsize) * cls.size(settings, network)

    @classmethod
    def size(cls, settings: LanguageMethod, network: CausalLM) -> int:
        return sum(network.parameters[name].numel() for name in cls._searched(settings, network))

    def parameters(self) -> dict[str, Tensor]:
        weights = self._writable(self._names)
        return {name: weights[name] for name in self._names}

    def model_of(self, parameters: dict[str, Tensor]) -> LanguageModel:
        return replace(self.model, weights={**self.model.weights, **parameters})

    @classmethod
    def _searched(cls, settings: LanguageMethod, network: CausalLM) -> list[str]:
        if settings.targets:
            return cls._matrices(settings, network)
        layers = network.choose_layers(settings.layers)
        return [
            name for name in network.parameters if not settings.layers or network.layer_of(name) in layers
        ]

    def members(self, step: int, draws: Draws, sigma: float) -> Members:
        ((direction, sign),) = draws
        for tensor, (name, weight) in enumerate(self._member.items()):
            mean = self.model.weight(name, self._network).to(self._network.device, torch.float32)
            self._noise.add(mean, sign * sigma, (step, direction, tensor), out=weight)
        return Members({**self.model.weights, **self._member})

    def move(self, step: int, draws: Draws, sigma: float) -> None:
        weights = self._writable(self._member)
        for (tensor, name), (direction, factor) in itertools.product(enumerate(self._member), draws):
            self._noise.add(weights[name], factor, (step, direction, tensor), out=weights[name])
