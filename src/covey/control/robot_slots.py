"""The tuned path: a `Robot` on `mujoco.batch`, which steps only the slots named, on a pool of threads."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np
from mujoco import batch
from numpy.typing import NDArray

from covey.control.robot import Random, Robot
from covey.control.slots import WHOLE_BATCH, Description, Ids, Outcome, Pulse
from covey.control.spaces import Space
from covey.errors import UsageError, suggest

# mj_step leaves these to mj_rnePostConstraint, which a batch cannot call. A sensor would trigger it, but
# in RK4's first stage rather than after its last, which is what Gymnasium observes.
_POST_CONSTRAINT = frozenset({"cacc", "cfrc_int", "cfrc_ext"})
# On these MuJoCo silently restarts the simulation. They are adjacent: QPOS, QVEL, QACC.
_DIVERGED = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)
_NO_STAGE = int(mujoco.mjtStage.mjSTAGE_NONE)


class _Data(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f'"{name}" is not among the robot\'s `fields`, {tuple(vars(self))}. Add it there.'
        )


class RobotSlots:
    def __init__(self, robot: Robot, size: int, threads: int, limit: int | None, pulse: Pulse) -> None:
        self._robot, self._pulse = robot, pulse
        self._limit = limit or robot.max_episode_steps
        model = robot.model
        _check(robot)
        self._late = _POST_CONSTRAINT.intersection(robot.fields)
        sleeps = model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP)
        self._batch = batch.Batch(
            model, size, threads, persistent=bool(self._late or sleeps or model.nplugin)
        )
        self._scratch = mujoco.MjData(model)
        self._fields = {
            name: np.array(self._field(name)) if name in self._late else self._field(name)
            for name in robot.fields
        }
        self._ctrl = self._batch.bind("ctrl")
        self._diverged = self._batch.warning[:, _DIVERGED, 1]
        self._elapsed = np.zeros(size, np.int64)
        self._defaults: dict[str, NDArray[Any]] = {}  # of the model fields that `reset` has changed
        self.description = self._probe()

    def reset(self, ids: Ids, seeds: NDArray[np.int64]) -> Outcome:
        outcome = Outcome.blank(len(ids), self.description.observations.features, len(self.description.parts))
        self._restart(ids, seeds)
        outcome.features[:] = self._robot.observe(self._read(ids))
        return outcome

    def step(self, ids: Ids, actions: NDArray[Any]) -> Outcome:
        self._pulse(WHOLE_BATCH)
        before = self._read(ids)
        errors = self._advance(ids, actions)
        after = self._read(ids)
        named = self._robot.reward(before, after, actions)
        parts = np.empty((len(named), len(ids)))
        for row, name in enumerate(self.description.parts):
            parts[row] = named[name]
        # Part by part: NumPy would sum a single episode's in another order than a batch's.
        reward = sum(parts[1:], parts[0].copy())
        terminated = np.zeros(len(ids), bool)
        terminated[:] = self._robot.done(after)
        if errors or self._diverged.any():
            lost = self._diverged[ids].any(axis=1) | np.isin(ids, list(errors))
            reward[lost], terminated[lost] = np.nan, True
            self._diverged[ids] = 0
        self._elapsed[ids] = elapsed = self._elapsed[ids] + 1
        features = np.asarray(self._robot.observe(after), np.float64)
        return Outcome(features, reward, terminated, elapsed >= self._limit, parts, errors)

    def close(self) -> None:
        del self._batch

    def _restart(self, ids: Ids, seeds: NDArray[np.int64]) -> None:
        self._pulse(WHOLE_BATCH)
        start = self._robot.reset(Random(seeds.tolist()))
        if not isinstance(start, Mapping):
            raise UsageError('The robot\'s reset must return a dict of fields, such as {"qpos": ...}.')
        changes = {name: value for name, value in start.items() if name not in batch.DATA_FIELDS}
        for name in changes.keys() - self._defaults.keys():
            self._defaults[name] = self._field(name)[0].copy()
        if self._defaults:
            self._write(ids, self._defaults | changes)
            self._batch.set_const(ids)
        self._batch.reset(ids, stage=_NO_STAGE)
        self._write(ids, {name: value for name, value in start.items() if name not in changes})
        self._batch.forward(ids)
        self._elapsed[ids] = 0
        for name in self._late:
            self._fields[name][ids] = 0

    def _advance(self, ids: Ids, actions: NDArray[Any]) -> dict[int, str]:
        errors = {}
        self._ctrl[ids] = actions
        try:
            self._batch.step(ids, self._robot.frame_skip)
        except batch.SimulationError as error:
            errors = {slot: f"failed in MuJoCo: {self._batch.error(slot)}" for slot in error.ids.tolist()}
        if self._late:
            self._post_constraint(ids)
        return errors

    def _post_constraint(self, ids: Ids) -> None:
        copies = [(self._fields[name], getattr(self._scratch, name)) for name in self._late]
        model = self._robot.model
        for slot in ids.tolist():
            if self._defaults:
                model = self._batch.get_model(slot, None if model is self._robot.model else model)
            mujoco.mj_rnePostConstraint(model, self._batch.get_data(slot, self._scratch))
            for rows, computed in copies:
                rows[slot] = computed

    def _read(self, ids: Ids) -> _Data:
        return _Data(**{name: rows[ids] for name, rows in self._fields.items()})

    def _write(self, ids: Ids, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            rows = self._field(name)
            if not rows.flags.writeable:
                raise UsageError(
                    f"The robot's reset cannot set {name}, which MuJoCo computes from the state."
                )
            if np.shape(value) not in (rows.shape[1:], (len(ids), *rows.shape[1:])):
                raise _wrong_shape(f"{name} from reset", value, len(ids), *rows.shape[1:])
            rows[ids] = value

    def _field(self, name: str) -> NDArray[Any]:
        if name not in batch.DATA_FIELDS and name not in batch.MODEL_FIELDS:
            hint = suggest(name, sorted(batch.DATA_FIELDS | batch.MODEL_FIELDS))
            raise UsageError(f'The robot names "{name}", which is not a field of MjData or MjModel. {hint}')
        rows: NDArray[Any] = self._batch.bind(name) if name in batch.DATA_FIELDS else self._batch.expand(name)
        return rows

    def _probe(self) -> Description:
        """Call each of the robot's functions once, so that a wrong shape is named before any training."""
        model, ids = self._robot.model, np.arange(min(3, self._batch.nsim), dtype=np.int32)
        n = len(ids)
        self._restart(ids, np.arange(n))
        data = self._read(ids)
        features = self._robot.observe(data)
        if np.ndim(features) != 2 or len(features) != n:
            raise _wrong_shape("observe", features, n, "features")
        parts = self._robot.reward(data, data, np.zeros((n, model.nu), np.float32))
        if not (isinstance(parts, Mapping) and parts):
            raise UsageError(
                'The robot\'s reward must return a dict of named parts, such as {"forward": ...}.'
            )
        per_episode = {"done": self._robot.done(data)} | {f'reward "{name}"': parts[name] for name in parts}
        for name, value in per_episode.items():
            if np.shape(value) not in ((), (n,)):
                raise _wrong_shape(name, value, n)
        limited = model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = (
            np.where(limited, model.actuator_ctrlrange, [-np.inf, np.inf]).astype(np.float32).T.tolist()
        )
        return Description(
            Space(kind="Box", shape=np.shape(features)[1:]),
            Space(kind="Box", shape=(model.nu,), low=low, high=high),
            threaded=True,
            parts=tuple(parts),
            survival_bonus=float(self._robot.survival_bonus),
        )


def _check(robot: Robot) -> None:
    if not robot.model.nu:
        raise UsageError(f"{robot.xml} has no actuators, so a policy has nothing to control. Add one.")
    for name in ("frame_skip", "max_episode_steps"):
        if not (isinstance(value := getattr(robot, name), int) and value > 0):
            raise UsageError(f"The robot's {name} is {value!r}. It must be a whole number, 1 or more.")


def _wrong_shape(what: str, value: Any, n: int, *rest: object) -> UsageError:
    expected = ", ".join(map(str, (n, *rest)))
    return UsageError(
        f"For {n} episodes, the robot's {what} has shape {list(np.shape(value))}. It must be [{expected}]."
    )
