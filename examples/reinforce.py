"""An RL learner of your own. docs/own-method.md explains it.

covey train task.name=gym:CartPole-v1 method.name=examples/reinforce.py:Reinforce budget.reward=475
"""

import jax
import jax.numpy as jnp

import covey


class Reinforce(covey.Learner):
    """Make each action likelier by how far the rewards after it beat the average."""

    lr: float = 0.005
    noise: float = 0.5
    """Standard deviation of continuous actions."""

    def explore(self, state):
        return self.actor.stochastic(jnp.log(self.noise))

    def update(self, state, batch, key, count):
        def earlier(later, now):
            total = now.reward + self.discount * jnp.where(now.terminated | now.truncated, 0, later)
            return total, total

        def loss(parameters):
            outputs = self.actor(parameters, flat.observation)
            return -(self.actor.log_prob(outputs, flat.action, jnp.log(self.noise)) * weights).mean()

        returns = jax.lax.scan(earlier, jnp.zeros(self.envs), batch, reverse=True)[1].ravel()
        weights = (returns - returns.mean()) / (returns.std() + 1e-8)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        actor = self.descend(state.actor, jax.grad(loss)(state.actor.parameters), policy=True)
        return state._replace(actor=actor), {"return": returns.mean()}
