"""Gymnasium's v5 MuJoCo tasks as robots. Each dataclass field is Gymnasium's argument of that name."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from covey.control.envs.robot import Random, Robot

_ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"

Range = tuple[float, float]


@dataclass
class _Stock(Robot):
    reset_noise_scale: float = 0.1
    _normal_velocities = False

    def reset(self, random: Random) -> dict[str, Any]:
        scale, model = self.reset_noise_scale, self.model
        qpos = model.qpos0 + random.uniform(-scale, scale, model.nq)
        if self._normal_velocities:
            return {"qpos": qpos, "qvel": random.normal(0, scale, model.nv)}
        return {"qpos": qpos, "qvel": random.uniform(-scale, scale, model.nv)}

    def _join(self, *blocks: Any) -> Any:
        return self.xp.concatenate([b if b.ndim == 2 else b.reshape(len(b), -1) for b in blocks], axis=1)

    def _clip(self, values: Any, low: float, high: float) -> Any:
        return self.xp.minimum(self.xp.maximum(values, low), high)  # a third of the time of NumPy's clip


@dataclass
class _Runner(_Stock):
    """A robot that is rewarded for its speed along x, less the cost of its controls."""

    forward_reward_weight: float = 1.0
    ctrl_cost_weight: float = 1e-3
    exclude_current_positions_from_observation: bool = True
    _ground_axes = 1  # how many of the first coordinates say where it stands

    def observe(self, data: Any) -> Any:
        return self._join(self._pose(data), data.qvel)

    def reward(self, before: Any, after: Any, action: Any) -> dict[str, Any]:
        return {
            "forward": self.forward_reward_weight * ((self._x(after) - self._x(before)) / self.dt),
            **self._bonus(after),
            "ctrl": -self.ctrl_cost_weight * (action * action).sum(axis=1),
        }

    def _pose(self, data: Any) -> Any:
        return data.qpos[:, self._ground_axes if self.exclude_current_positions_from_observation else 0 :]

    def _x(self, data: Any) -> Any:
        return data.qpos[:, 0]

    def _bonus(self, data: Any) -> dict[str, Any]:
        return {}


@dataclass
class HalfCheetah(_Runner):
    xml = str(_ASSETS / "half_cheetah.xml")
    frame_skip: int = 5
    ctrl_cost_weight: float = 0.1
    _normal_velocities = True


@dataclass
class Swimmer(_Runner):
    xml = str(_ASSETS / "swimmer.xml")
    frame_skip: int = 4
    ctrl_cost_weight: float = 1e-4
    _ground_axes = 2


@dataclass
class _Legged(_Runner):
    """A runner that can fall."""

    healthy_reward: float = 1.0
    terminate_when_unhealthy: bool = True

    def __post_init__(self) -> None:
        self.survival_bonus = self.healthy_reward

    def done(self, data: Any) -> Any:
        return ~self._healthy(data) if self.terminate_when_unhealthy else False

    def _bonus(self, data: Any) -> dict[str, Any]:
        return {"survive": self._healthy(data) * self.healthy_reward}

    def _healthy(self, data: Any) -> Any:
        raise NotImplementedError


def _inside(values: Any, bounds: Any) -> Any:
    low, high = bounds
    return (low < values) & (values < high)


@dataclass
class Walker2d(_Legged):
    xml = str(_ASSETS / "walker2d_v5.xml")
    frame_skip: int = 4
    reset_noise_scale: float = 5e-3
    healthy_z_range: Range = (0.8, 2.0)
    healthy_angle_range: Range = (-1.0, 1.0)

    def observe(self, data: Any) -> Any:
        return self._join(self._pose(data), self._clip(data.qvel, -10.0, 10.0))

    def _healthy(self, data: Any) -> Any:
        return _inside(data.qpos[:, 1], self.healthy_z_range) & _inside(
            data.qpos[:, 2], self.healthy_angle_range
        )


@dataclass
class Hopper(Walker2d):
    xml = str(_ASSETS / "hopper.xml")
    healthy_z_range: Range = (0.7, inf)
    healthy_angle_range: Range = (-0.2, 0.2)
    healthy_state_range: Range = (-100.0, 100.0)

    def _healthy(self, data: Any) -> Any:
        return _inside(self.xp.concatenate([data.qpos[:, 1:], data.qvel], axis=1), self._bounds).all(axis=1)

    @cached_property
    def _bounds(self) -> tuple[Any, Any]:
        """The three healthy ranges as one pair of bounds, over the height, the angle and the other state."""
        bounds = np.full((self.model.nq - 1 + self.model.nv, 2), self.healthy_state_range, float)
        bounds[0] = self.healthy_z_range
        bounds[1] = np.clip(self.healthy_angle_range, *self.healthy_state_range)
        return bounds[:, 0].copy(), bounds[:, 1].copy()


@dataclass
class Ant(_Legged):
    xml = str(_ASSETS / "ant.xml")
    fields = ("qpos", "qvel", "xpos", "cfrc_ext")
    frame_skip: int = 5
    ctrl_cost_weight: float = 0.5
    contact_cost_weight: float = 5e-4
    healthy_z_range: Range = (0.2, 1.0)
    contact_force_range: Range = (-1.0, 1.0)
    include_cfrc_ext_in_observation: bool = True
    _ground_axes = 2
    _normal_velocities = True

    def observe(self, data: Any) -> Any:
        contacts = [self._contacts(data)[:, 1:]] if self.include_cfrc_ext_in_observation else []
        return self._join(self._pose(data), data.qvel, *contacts)

    def reward(self, before: Any, after: Any, action: Any) -> dict[str, Any]:
        cost = self.contact_cost_weight * (self._join(self._contacts(after)) ** 2).sum(axis=1)
        return super().reward(before, after, action) | {"contact": -cost}

    def _x(self, data: Any) -> Any:
        return data.xpos[:, 1, 0]

    def _healthy(self, data: Any) -> Any:
        low, high = self.healthy_z_range
        return (low <= data.qpos[:, 2]) & (data.qpos[:, 2] <= high)

    def _contacts(self, data: Any) -> Any:
        return self._clip(data.cfrc_ext, *self.contact_force_range)


@dataclass
class Humanoid(_Legged):
    xml = str(_ASSETS / "humanoid.xml")
    fields = ("qpos", "qvel", "xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    frame_skip: int = 5
    reset_noise_scale: float = 1e-2
    forward_reward_weight: float = 1.25
    ctrl_cost_weight: float = 0.1
    contact_cost_weight: float = 5e-7
    contact_cost_range: Range = (-inf, 10.0)
    healthy_reward: float = 5.0
    healthy_z_range: Range = (1.0, 2.0)
    include_cinert_in_observation: bool = True
    include_cvel_in_observation: bool = True
    include_qfrc_actuator_in_observation: bool = True
    include_cfrc_ext_in_observation: bool = True
    _ground_axes = 2

    def observe(self, data: Any) -> Any:
        optional = [
            (self.include_cinert_in_observation, data.cinert[:, 1:]),
            (self.include_cvel_in_observation, data.cvel[:, 1:]),
            (self.include_qfrc_actuator_in_observation, data.qfrc_actuator[:, 6:]),
            (self.include_cfrc_ext_in_observation, data.cfrc_ext[:, 1:]),
        ]
        return self._join(self._pose(data), data.qvel, *(block for wanted, block in optional if wanted))

    def reward(self, before: Any, after: Any, action: Any) -> dict[str, Any]:
        cost = self.contact_cost_weight * (self._join(after.cfrc_ext) ** 2).sum(axis=1)
        parts = super().reward(before, after, action.astype(after.qpos.dtype))  # here Gymnasium reads ctrl
        return parts | {"contact": -self._clip(cost, *self.contact_cost_range)}

    def _x(self, data: Any) -> Any:
        mass = self.model.body_mass
        return (data.xipos[:, :, 0] * mass).sum(axis=1) / mass.sum()

    def _healthy(self, data: Any) -> Any:
        return _inside(data.qpos[:, 2], self.healthy_z_range)


@dataclass
class InvertedPendulum(_Stock):
    xml = str(_ASSETS / "inverted_pendulum.xml")
    frame_skip: int = 2
    reset_noise_scale: float = 0.01

    def observe(self, data: Any) -> Any:
        return self._join(data.qpos, data.qvel)

    def reward(self, before: Any, after: Any, action: Any) -> dict[str, Any]:
        return {"survive": ~self.done(after) * 1.0}

    def done(self, data: Any) -> Any:
        return abs(data.qpos[:, 1]) > 0.2


@dataclass
class InvertedDoublePendulum(_Stock):
    xml = str(_ASSETS / "inverted_double_pendulum.xml")
    fields = ("qpos", "qvel", "site_xpos", "qfrc_constraint")
    frame_skip: int = 5
    healthy_reward: float = 10.0
    _normal_velocities = True

    def observe(self, data: Any) -> Any:
        cart, angles = data.qpos[:, :1], data.qpos[:, 1:]
        limited = self._clip(self._join(data.qvel, data.qfrc_constraint[:, :1]), -10.0, 10.0)
        return self._join(cart, self.xp.sin(angles), self.xp.cos(angles), limited)

    def reward(self, before: Any, after: Any, action: Any) -> dict[str, Any]:
        tip, spin = after.site_xpos[:, 0], after.qvel
        return {
            "survive": ~self.done(after) * self.healthy_reward,
            "distance": -(0.01 * tip[:, 0] ** 2 + (tip[:, 2] - 2) ** 2),
            "velocity": -(1e-3 * spin[:, 1] ** 2 + 5e-3 * spin[:, 2] ** 2),
        }

    def done(self, data: Any) -> Any:
        return data.site_xpos[:, 0, 2] <= 1
