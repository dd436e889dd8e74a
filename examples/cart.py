"""A robot of your own: a cart that carries an upright pole over the floor at a set speed.

Masses and friction differ in every episode. Train it with `covey train examples/cart.toml`.
"""

from dataclasses import dataclass

import covey


@dataclass
class Cart(covey.Robot):
    xml = "cart.xml"
    frame_skip = 2
    max_episode_steps = 300

    speed: float = 1.0  # task.args.speed

    def reset(self, random):
        model = self.model
        heavier = random.uniform(0.7, 1.3, model.nbody)
        return {
            "qpos": model.qpos0 + random.uniform(-0.05, 0.05, model.nq) * self.xp.array([1, 0, 1]),
            "body_mass": model.body_mass * heavier,
            "body_inertia": model.body_inertia * heavier[:, :, None],
            "geom_friction": model.geom_friction * random.uniform(0.5, 1.5)[:, None, None],
        }

    def observe(self, data):
        return self.xp.stack([data.qpos[:, 2], data.qvel[:, 2], data.qvel[:, 0]], axis=1)

    def reward(self, before, after, action):
        speed = (after.qpos[:, 0] - before.qpos[:, 0]) / self.dt
        return {
            "speed": self.xp.exp(-((speed - self.speed) ** 2)),
            "effort": -0.1 * (action**2).sum(axis=1),
        }

    def done(self, data):
        return abs(data.qpos[:, 2]) > 0.5
