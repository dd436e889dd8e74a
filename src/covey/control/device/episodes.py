"""Playing whole episodes on the device. Those that end are masked, and the loop stops with the last."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from covey.control.device.compilation import AXIS
from covey.control.envs.batched import EnvInfo
from covey.control.envs.jax_env import JaxEnv
from covey.control.envs.spaces import Space
from covey.control.policy.network import Carry
from covey.control.policy.policy import Params, Policy
from covey.control.rollout.types import Episodes


class EpisodeSums(NamedTuple):
    """One row for each episode."""

    reward: Array  # NaN for one that failed
    shifted: Array  # summed apart, or a shift that cancels the reward would leave its rounding as a signal
    residual: Array  # what float32 has rounded off `shifted`
    length: Array
    parts: Array
    # Of the observations that were acted on, around the first. No columns unless asked for.
    origin: Array
    sums: Array
    squares: Array

    def episodes(self) -> Episodes:
        """On the host, and in float64."""
        reward, _, residual, length, parts, origin, sums, squares = (np.asarray(x, np.float64) for x in self)
        with np.errstate(invalid="ignore"):  # in the rows of episodes that failed
            episodes = Episodes.from_sums(reward, length.astype(np.int64), parts, origin, sums, squares)
        episodes.residual = residual
        return episodes


class _Loop(NamedTuple):
    time: Array
    live: Array
    states: Any
    carry: Carry[Array]
    totals: EpisodeSums


def start(env: JaxEnv, seeds: Array) -> Any:
    return jax.vmap(lambda seed: env.reset(jax.random.key(seed, impl="threefry2x32")))(seeds)


def features(env: JaxEnv, space: Space, states: Any) -> Array:
    return jax.vmap(lambda state: _flatten(space, env.observe(state)))(states)


def step(env: JaxEnv, description: EnvInfo, states: Any, actions: Array) -> tuple[Any, Array, Array, Array]:
    """The next states, the rewards, their parts, and which episodes have ended."""

    def one(state: Any, action: Array) -> tuple[Any, Array, Array, Array]:
        state, reward, done = env.step(state, action)
        parts = jnp.array([reward[name] for name in description.parts], jnp.float32)
        total = parts.sum() if description.parts else jnp.asarray(reward, jnp.float32)
        return state, total, parts, jnp.asarray(done, bool)

    return jax.vmap(one)(states, actions)


def play(
    env: JaxEnv,
    description: EnvInfo,
    policy: Policy,
    params: Params,
    states: Any,
    observe: bool = False,
    shift: float = 0.0,
) -> EpisodeSums:
    """A batch of episodes, from `states` to their ends. `act` takes features [n, features]."""

    def advance(loop: _Loop) -> _Loop:
        time, live, states, carry, tally = loop
        seen = features(env, description.observations, states)
        actions, carry, _ = policy.step(params, carry, seen)
        states, reward, parts, done = step(env, description, states, actions)
        # An argmax would hide a NaN, and the normaliser would keep it for good.
        reward = jnp.where(jnp.isfinite(seen).all(axis=1), reward, jnp.nan)
        offsets = jnp.where(live[:, None], seen[:, :columns] - tally.origin, 0)
        term = jnp.where(live, reward - shift, 0)
        shifted = tally.shifted + term
        tally = EpisodeSums(
            tally.reward + jnp.where(live, reward, 0),
            shifted,
            tally.residual + (term - (shifted - tally.shifted)),  # Kahan's compensation
            tally.length + live,
            tally.parts + jnp.where(live[:, None], parts, 0),
            tally.origin,
            tally.sums + offsets,
            tally.squares + offsets * offsets,
        )
        return _Loop(time + 1, live & ~done & jnp.isfinite(reward), states, carry, tally)

    def going(loop: _Loop) -> Array:
        return (loop.time < env.max_episode_steps) & loop.live.any()

    columns = description.observations.features if observe else 0
    origin = features(env, description.observations, states)[:, :columns]
    n, zeros = len(origin), jnp.zeros_like(origin)
    total, parts = jnp.zeros(n, jnp.float32), jnp.zeros((n, len(description.parts)), jnp.float32)
    empty = EpisodeSums(total, total, total, jnp.zeros(n, jnp.int32), parts, origin, zeros, zeros)
    first = _Loop(jnp.int32(0), jnp.ones(n, bool), states, policy.initial_carry(n), empty)
    tally = jax.lax.while_loop(going, advance, first).totals
    sound = jnp.isfinite(tally.reward) & jnp.isfinite(tally.squares).all(axis=1)
    reward, shifted = (jnp.where(sound, x, jnp.nan) for x in (tally.reward, tally.shifted))
    return tally._replace(reward=reward, shifted=shifted)


def in_chunks(work: Callable[[Array], EpisodeSums], count: int, chunk: int) -> EpisodeSums:
    """`work` on the numbers below `count`, shared among the devices, at most `chunk` at a time on each.

    It gives the same number of rows for each number. Every device gets all the rows, in order.
    """
    devices = jax.lax.axis_size(AXIS)
    rounds = -(-count // (devices * chunk))
    size = -(-count // (devices * rounds))
    numbers = jax.lax.axis_index(AXIS) * rounds * size + jnp.arange(rounds * size).reshape(rounds, size)
    mine = jax.lax.map(work, jnp.minimum(numbers, count - 1))  # the last number fills what is left over

    # As one matrix, since the devices must meet for each array that they exchange.
    rows = rounds * mine.reward.shape[1]
    columns = [jax.lax.bitcast_convert_type(x, jnp.int32).reshape(rows, x.size // rows) for x in mine]
    every = jax.lax.all_gather(jnp.concatenate(columns, axis=1), AXIS, tiled=True)
    every = every[: count * rows // (rounds * size)]  # without the filling
    pieces = jnp.split(every, np.cumsum([x.shape[1] for x in columns[:-1]]), axis=1)
    return EpisodeSums(
        *(
            jax.lax.bitcast_convert_type(piece, x.dtype).reshape(len(every), *x.shape[2:])
            for piece, x in zip(pieces, mine, strict=True)
        )
    )


def _flatten(space: Space, value: Any) -> Array:
    """As `Space.flatten` does on the host. A category outside its space becomes NaN."""
    if space.children:
        return jnp.concatenate([_flatten(child, value[key]) for key, child in space.children])
    flat = jnp.ravel(jnp.asarray(value))
    if not space.counts:
        return flat.astype(jnp.float32)
    elements, categories = space.categories()
    hot = flat[elements] == categories
    return jnp.where(hot.sum() == space.elements, hot.astype(jnp.float32), jnp.nan)
