"""What ES with noise from the activations trains: an adapter, or a quantized model's codes."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from covey import seeds
from covey.llm.engine.protocol import Members
from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.lora import Lora
from covey.llm.model.multi_lora import MultiLora
from covey.llm.search.adapter_shape import kaiming_uniform
from covey.llm.search.quantized import CodeSpace
from covey.llm.search.spaces import LoraSpace
from covey.llm.settings.es import FEATURES, LanguageEs
from covey.llm.trainers.activation_es import ActivationEsTrainer
from covey.run.protocols import Row


class AdapterEsTrainer(ActivationEsTrainer):
    _space: LoraSpace

    @staticmethod
    def bytes(method: LanguageEs, outline: CausalLM) -> int:
        return 2 * LoraSpace.bytes(method, outline)

    @property
    def _adapter(self) -> Lora:
        assert self._space.model.adapter
        return self._space.model.adapter

    def _add(self, ups: dict[str, Tensor]) -> Row:
        self._space.add_to_ups(ups)
        return {}

    def _build_reader(self) -> Members:
        """Leave out the rows of zeros that pad an inherited adapter."""
        model = self._space.model.members(self._network)
        assert model.adapters
        factors = dict(model.adapters.factors)
        for name in factors.keys() - set(self._modules):
            down, up = factors[name]
            used = int(down[0].any(1).nonzero().max()) + 1 if down.any() else 1
            factors[name] = down[:, :used], up[:, :used]
        return model._replace(adapters=MultiLora(factors, model.adapters.scale))


class CodeEsTrainer(ActivationEsTrainer):
    _space: CodeSpace

    @cached_property
    def _adapter(self) -> Lora:
        """An adapter that changes nothing. It is no part of the model, and only gives the features."""
        random = np.random.default_rng(seeds.entropy(self._seed, seeds.Stream.WEIGHTS))
        linears, device = {name: self._network.linears[name] for name in self._modules}, self._network.device
        factors = {
            name: (kaiming_uniform(FEATURES, x.inputs, random).to(device), torch.zeros(FEATURES, x.outputs))
            for name, x in linears.items()
        }
        return Lora(factors, FEATURES)

    def _add(self, ups: dict[str, Tensor]) -> Row:
        return self._space.add_products({x: (self._adapter.factors[x][0], up) for x, up in ups.items()})

    def _build_reader(self) -> Members:
        return Members(self._space.model.weights, self._adapter.adapters(self._network))
