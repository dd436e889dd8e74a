"""A rule of your own for PBT.

covey train task.name=jax:CartPole-v1 method.name=examples/follow_the_leader.py:FollowTheLeader
"""

import covey


class FollowTheLeader(covey.Pbt):
    """Everyone copies the best member, and tries settings near its own."""

    def select(self, roster, fitness, rng):
        best = fitness.argmax()
        factors = rng.uniform(0.5, 2, roster.settings.shape)
        factors[best] = 1
        roster.parents[:] = best
        roster.settings[:] = self.space.multiplied(roster.settings[best], factors)
        return roster
