"""A policy with memory, in a module that workers can import."""

from functools import cached_property

import numpy as np

from covey.control.policy.network import Network
from covey.control.policy.policy import Policy


class RunningSum(Network):
    """Its one output is its one weight times the sum of the episode's first features so far."""

    size = 1

    def init(self, rng):
        return np.ones(1, np.float32)

    def layers(self, weights):
        return [weights]

    def with_features(self, layers, x):
        return layers[0] * x, x

    def initial_carry(self, episodes):
        return (np.zeros((episodes, 1), np.float32),)

    def step(self, layers, carry, x):
        total = carry[0] + x[:, :1]
        return *self.with_features(layers, total), (total,)


class StatefulPolicy(Policy):
    @cached_property
    def network(self):
        return RunningSum()
