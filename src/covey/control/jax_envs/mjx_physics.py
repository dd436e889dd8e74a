"""One MuJoCo model on MJX, whose fields have the names and shapes that they have on the host."""

import copy
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from mujoco.batch import DATA_FIELDS

from covey.control.envs.robot_batch import POST_CONSTRAINT
from covey.control.jax_envs import mjx_rk4, warp
from covey.errors import UsageError

Fields = dict[str, Any]

_EVOLVING = ("time", "qpos", "qvel", "act", "qacc_warmstart")
_INPUTS = {*_EVOLVING, "ctrl", "mocap_pos", "mocap_quat", "userdata", "qfrc_applied", "xfrc_applied"}
# These are MJX's private arrays that have the same layout as MuJoCo's.
_PRIVATE = POST_CONSTRAINT | {
    *("cinert", "crb", "subtree_linvel", "subtree_angmom", "actuator_velocity", "ten_velocity"),
}
# A change to one of these changes the inertia at rest, from which MuJoCo takes each constraint's softness.
_INERTIAL = ("body_", "dof_armature", "jnt_pos", "jnt_axis", "qpos0", "tendon_armature")
# Over a batch MJX runs every line-search iteration that it may: 50 by default. Newton's method goes on to
# the same minimum after a shorter search.
_LINE_SEARCH = 4
_CONTACTS = 48  # Warp has room for this many in the average simulation, and for their constraints in each


class Physics:
    """Steps one simulation. A state is a dict of the fields that outlive a step or that the robot reads."""

    def __init__(self, model: Any, fields: Iterable[str], warp_batch: int = 0) -> None:
        """With a `warp_batch`, MuJoCo Warp takes the steps, for up to that many simulations at once."""
        self._host, self._host_data = model, mujoco.MjData(model)
        self._warp: tuple[Any, Any] | None = None
        try:
            adapted = _adapted(model)
            placed = mjx.put_model(adapted, impl="jax"), mjx.make_data(adapted, impl="jax")
            if warp_batch:
                self._warp = _on_warp(adapted, warp_batch, bool(POST_CONSTRAINT.intersection(fields)))
        except NotImplementedError as error:
            raise unsupported(f"this model ({str(error).rstrip('.')})") from None
        # MJX commits its arrays to the first device, but episodes may run on any device.
        self._model, self._blank = jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), placed)
        self._fields = tuple(fields)
        self._kept = {*_EVOLVING, *DATA_FIELDS.intersection(self._fields)}
        for name in sorted(self._kept - _PRIVATE):
            if name not in {field.name for field in mjx.Data.fields()}:
                raise unsupported(f'the field "{name}"')

    def start(self, values: Mapping[str, Any]) -> Fields:
        state = {}
        for name, value in values.items():
            default = self._default(name)
            state[name] = jnp.asarray(value, default.dtype).reshape(default.shape)
        if any(name.startswith(_INERTIAL) for name in state):
            state |= _inertial_constants(_with_fields(self._model, self._blank, state)[0], self._blank)
        model, data = self._load(state)
        if not self._kept <= _INPUTS:
            data = mjx.forward(model, data)
        state |= self._keep(data)
        return state | {name: jnp.zeros_like(state[name]) for name in POST_CONSTRAINT & self._kept}

    def advance(self, state: Fields, control: Callable[[Fields], Any], steps: int) -> tuple[Fields, Any]:
        """Return the state after `steps` physics steps, and whether the simulation has diverged.

        `control` gives the controls for each physics step, from the state before it.
        """
        model, data = self._load(state)
        step = mjx_rk4.step if mjx_rk4.applies(self._host) and not self._warp else mjx.step

        def controlled(data: Any, _: None) -> tuple[Any, None]:
            controls = jnp.asarray(control(state | self._keep(data)), data.ctrl.dtype)
            return step(model, data.replace(ctrl=controls)), None

        data, _ = jax.lax.scan(controlled, data, length=steps)
        if POST_CONSTRAINT & self._kept and not self._warp:
            data = mjx.rne_postconstraint(model, data)
        diverged = ~(abs(jnp.concatenate([data.qpos, data.qvel, data.qacc])) < mujoco.mjMAXVAL).all()
        diverged |= warp.overflowed(data) if self._warp else False
        # Restart a diverged simulation, as MuJoCo does. On NaN the solver never converges, and the whole
        # batch would wait.
        restarted = {
            name: jnp.where(diverged, getattr(self._blank, name), getattr(data, name)) for name in _EVOLVING
        }
        return state | self._keep(data) | restarted, diverged

    def read(self, state: Fields) -> Fields:
        """Return the robot's fields as a batch of one."""
        host = {
            name: attrgetter(name)(self._host_data if name in DATA_FIELDS else self._host)
            for name in self._fields
        }
        return {
            name: jnp.asarray(state.get(name, value)).reshape(1, *np.shape(value))
            for name, value in host.items()
        }

    def pose(self, state: Fields) -> Fields:
        """Return the fields that a picture depends on."""
        return {
            name: state.get(name, getattr(self._blank, name)) for name in ("qpos", "mocap_pos", "mocap_quat")
        }

    def _default(self, name: str) -> Any:
        try:
            default = attrgetter(name)(self._blank if name in DATA_FIELDS else self._model)
        except AttributeError:
            default = None
        if not isinstance(default, jax.Array):  # any other field is a constant of the program
            raise unsupported(f'a reset that sets "{name}"')
        return default

    def _load(self, state: Fields) -> tuple[Any, Any]:
        if self._warp:
            model, blank = map(warp.refilled, self._warp)
            return _with_fields(model, blank, state)
        return _with_fields(self._model, self._blank, state)

    def _keep(self, data: Any) -> Fields:
        return {name: attrgetter(_path(name))(data) for name in sorted(self._kept)}


def unsupported(what: str) -> UsageError:
    return UsageError(
        f'MJX does not support {what}. Run the robot on the host: remove "mjx:" from task.name.'
    )


def _with_fields(model: Any, blank: Any, state: Fields) -> tuple[Any, Any]:
    model = model.tree_replace({name: state[name] for name in state if name not in DATA_FIELDS})
    return model, blank.tree_replace({_path(n): state[n] for n in state if n in DATA_FIELDS})


def _on_warp(host: Any, batch: int, post_constraint: bool) -> tuple[Any, Any]:
    model = warp.prepared(mjx.put_model(host, impl="warp"))
    model = model.tree_replace({"opt._impl.run_rne_postconstraint": post_constraint})
    return model, mjx.make_data(
        host, impl="warp", naconmax=_CONTACTS * batch, njmax=4 * _CONTACTS + 2 * host.nv
    )


def _path(name: str) -> str:
    return f"_impl.{name}" if name in _PRIVATE else name


def _adapted(model: Any) -> Any:
    """Return a copy of the model with the same physics, and with solver settings that suit MJX."""
    ignored = {"plugins": model.nplugin, "delays": model.nhistory, "noslip": model.opt.noslip_iterations}
    for feature, present in ignored.items():
        if present:  # MJX would run the model without them
            raise NotImplementedError(f"it has {feature}")
    model = copy.copy(model)
    if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:
        model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    if model.opt.solver == mujoco.mjtSolver.mjSOL_NEWTON and model.opt.iterations >= 50:
        model.opt.ls_iterations = min(model.opt.ls_iterations, _LINE_SEARCH)
    return model


def _inertial_constants(model: Any, blank: Any) -> Fields:
    """Compute the constants that `mj_setConst`, which MJX lacks, derives from the masses."""
    data = mjx.fwd_position(model, blank.replace(qpos=model.qpos0))
    inverse = jnp.linalg.inv(mjx.full_m(model, data))

    def mobility(jacobian: Any) -> Any:
        return ((jacobian @ inverse) * jacobian).sum(axis=-1)

    def of_body(point: Any, body: Any) -> Any:
        return jnp.stack([mobility(jacobian.T).mean() for jacobian in mjx.jac(model, data, point, body)])

    # A ball joint's three axes share their mean, as do a free joint's translations and its rotations.
    groups = model.dof_jntid * 2 + (np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]) // 3
    together = groups[:, None] == groups
    below = np.eye(model.nbody, dtype=np.float32)
    for body in range(model.nbody - 1, 0, -1):
        below[model.body_parentid[body]] += below[body]
    return {
        "body_subtreemass": below @ model.body_mass,
        "body_invweight0": jax.vmap(of_body)(data.xipos, jnp.arange(model.nbody)),
        "dof_invweight0": (together / together.sum(axis=1, keepdims=True)) @ jnp.diag(inverse),
        "tendon_invweight0": mobility(data._impl.ten_J),
    }
