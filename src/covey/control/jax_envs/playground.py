"""A MuJoCo Playground environment as a `JaxEnv`."""

import io
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from mujoco import mjx
from mujoco_playground import registry

from covey.control.envs import arguments
from covey.control.envs.jax_env import JaxEnv
from covey.control.envs.raycast import Camera
from covey.control.envs.view import DEFAULT_VIEW, View
from covey.control.jax_envs import warp
from covey.errors import UsageError, suggest
from covey.recipe.validation import spell

_TUNED_BATCH = 2048  # Playground sizes Warp's buffer of contacts for about this many episodes, or for more
_SMALLER_BATCHES = {"AlohaSinglePegInsertion": 1024}
_MODEL = "covey_model"  # the key in a state's info of the model's fields that were drawn for the episode


class Playground(JaxEnv):
    def __init__(self, name: str, args: Mapping[str, Any], randomize: bool, warp_batch: int) -> None:
        """With a `warp_batch`, MuJoCo Warp takes the steps, for up to that many episodes at once."""
        config = configured(name, args)
        config.impl = "warp" if warp_batch else "jax"
        for key in ("naconmax", "naccdmax") if warp_batch else ():
            if key in config and key not in args:
                config[key] = -(-config[key] // _SMALLER_BATCHES.get(name, _TUNED_BATCH)) * warp_batch
        try:
            env = registry.load(name, config)
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            raise UsageError(
                f"Playground could not fetch or find its robots ({error}). It clones the MuJoCo Menagerie "
                "on first use: run this once with git installed and github.com in reach."
            ) from None
        with redirect_stdout(io.StringIO()):  # it prints a remark if the environment has none
            self._randomizer = registry.get_domain_randomizer(name) if randomize else None
        self._repeats, self._env, self._blank = config.action_repeat, env, None
        if warp_batch:
            env._mjx_model = warp.prepared(env.mjx_model)
            sizes = {key: config[key] for key in ("naconmax", "naccdmax", "njmax") if key in config}
            self._blank = mjx.make_data(env.mj_model, impl="warp", **sizes)._impl
        # These are jitted so that each is traced once, and so that `step` edits its own copy of the state's
        # dicts.
        self._reset, self._step = jax.jit(self._first), jax.jit(self._next)
        self.max_episode_steps = -(-config.episode_length // self._repeats)
        seen = jax.eval_shape(lambda: self.observe(self.reset(jax.random.key(0))))
        self.observation_space = Box(-np.inf, np.inf, seen.shape)
        self.action_space = Box(-1, 1, (env.action_size,))

    def reset(self, key: Any) -> Any:
        return self._reset(key)

    def observe(self, state: Any) -> Any:
        # The other entries are privileged: they are for a critic, and a real robot would not have them.
        return state.obs["state"] if isinstance(state.obs, Mapping) else state.obs

    def step(self, state: Any, action: Any) -> tuple[Any, Any, Any]:
        def repeat(carry: tuple[Any, Any, Any], _: None) -> tuple[tuple[Any, Any, Any], None]:
            state, total, done = carry
            state = self._step(state, action)
            return (state, total + jnp.where(done, 0, state.reward), done | (state.done != 0)), None

        return jax.lax.scan(repeat, (state, jnp.float32(0), jnp.bool(False)), length=self._repeats)[0]

    @property
    def dt(self) -> float:
        return float(self._env.dt * self._repeats)

    @property
    def mujoco_model(self) -> Any:
        return self._env.mj_model

    def painter(self, view: View = DEFAULT_VIEW) -> Callable[[Any], Any]:
        camera = Camera(self.mujoco_model, view)
        return lambda state: camera.picture(state.data)

    def _first(self, key: Any) -> Any:
        drawn = {}
        if self._randomizer:  # it takes a batch of keys, and marks each field that it draws with an axis
            models, axes = self._randomizer(
                self._env.mjx_model, jax.random.key_data(jax.random.fold_in(key, 7))[None]
            )
            names = [
                jax.tree_util.keystr(path, simple=True, separator=".")
                for path, _ in jax.tree.leaves_with_path(axes)
            ]
            drawn = {name: attrgetter(name)(models)[0] for name in names}
        with self._model_with(drawn):
            state = self._env.reset(jax.random.key_data(key))
        if drawn:
            state.info[_MODEL] = drawn
        return state if self._blank is None else state.replace(data=state.data.replace(_impl=None))

    def _next(self, state: Any, action: Any) -> Any:
        with self._model_with(state.info.get(_MODEL, {})):
            if self._blank is None:
                return self._env.step(state, action)
            state = self._env.step(
                state.replace(data=state.data.replace(_impl=warp.refilled(self._blank))), action
            )
        reward = jnp.where(warp.overflowed(state.data), jnp.nan, state.reward)
        return state.replace(data=state.data.replace(_impl=None), reward=reward)

    def _model_with(self, fields: Mapping[str, Any]) -> AbstractContextManager[object]:
        """Give the environment an episode's own model while it is traced, as Playground's wrapper does."""
        if not fields:
            return nullcontext()
        return patch.object(self._env, "_mjx_model", self._env.mjx_model.tree_replace(dict(fields)))


def configured(name: str, args: Mapping[str, Any]) -> Any:
    if name not in registry.ALL_ENVS:
        raise UsageError(f'Playground has no environment "{name}". {suggest(name, registry.ALL_ENVS)}')
    config = registry.get_default_config(name)
    config.update({"vision": False} if "vision" in config else {})
    defaults = dict(_flattened(config.to_dict()))
    for key, value in _flattened(args):
        if key not in defaults:
            raise UsageError(f"task.args.{key} is not a setting of {name}. {suggest(key, defaults)}")
        if key == "vision" and value:
            raise UsageError(
                "Covey cannot train on Playground's rendered pixels. Leave task.args.vision out."
            )
        if key == "impl" and value not in ("jax", "warp"):
            raise UsageError(f'task.args.impl = {spell(value)} is neither "jax" nor "warp". Leave it out.')
        try:
            config.update_from_flattened_dict({key: value})
        except TypeError:
            raise arguments.wrong_kind(key, value, defaults[key]) from None
    for key in ("episode_length", "action_repeat"):
        if config[key] < 1:
            raise UsageError(f"task.args.{key} = {config[key]} must be 1 or more.")
    return config


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
