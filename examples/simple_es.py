"""An evolution strategy from nothing. docs/own-method.md explains it.

covey train task.name=gym:CartPole-v1 method.name=examples/simple_es.py:SimpleEs budget.reward=475
"""

import jax.numpy as jnp

import covey


class SimpleEs(covey.Strategy):
    """Move toward the members that did better than the rest."""

    lr: float = 0.05
    """Step size of the update."""
    momentum: float = 0.5
    """The share of the last step that is added to this one."""

    def init(self, mean, key):
        return super().init(mean, key)._replace(own=jnp.zeros_like(mean))

    def member(self, state, member_id):
        return state.mean + self.sigma * self.noise(state, member_id)

    def update(self, state, fitness):
        advantage = (fitness - fitness.mean()) / fitness.std()
        ascent = self.weighted_noise(state, jnp.arange(self.population), advantage) / self.population
        step = self.momentum * state.own + self.lr * ascent
        return state._replace(mean=state.mean + step, own=step)
