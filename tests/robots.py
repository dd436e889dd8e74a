"""A small robot. It is apart from the other toys, whose workers then start without MuJoCo."""

import time
from functools import cached_property

import mujoco
import numpy as np

import covey


class Slider(covey.Robot):
    """A mass on a rail, pushed by its one motor."""

    xml = "slider.xml"
    max_episode_steps = 10

    def __init__(self, flaw=None):
        self.flaw = flaw

    def reset(self, random):
        if self.flaw == "diverges":
            return {"qvel": np.where(random.uniform(0, 1, 1) < 0.5, 1e12, 0.0)}
        if self.flaw == "misnames":
            return {"body_mas": self.model.body_mass}
        return {"body_mass": self.model.body_mass * random.uniform(1, 3)[:, None]}

    def observe(self, data):
        if self.flaw == "undeclared":
            return data.xpos[:, 1]
        if self.flaw == "edits":
            data.qpos[:] = 0
        if self.flaw == "hangs" and (data.qvel > 0.01).any():
            time.sleep(600)
        return data.qvel[:, 0] if self.flaw == "flat" else data.qvel

    def reward(self, before, after, action):
        return {"speed": after.qvel if self.flaw == "column" else after.qvel[:, 0], "wage": 1.0}

    def done(self, data):
        return None if self.flaw == "silent" else False


class Stiff(Slider):
    """A spring so stiff that the physics diverges at four times the model's timestep."""

    frame_skip = 8
    max_episode_steps = 100

    @cached_property
    def model(self):
        model = super().model
        model.opt.integrator, model.opt.timestep = mujoco.mjtIntegrator.mjINT_RK4, 0.001
        model.jnt_stiffness[:] = 5e5 * model.body_mass[1]
        return model

    def reset(self, random):
        return {"qpos": random.uniform(-1e-3, 1e-3, 1)}
