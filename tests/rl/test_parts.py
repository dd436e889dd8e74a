"""What the learners share, against closed forms and other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import given
from hypothesis import strategies as st

from covey.control.rollout.types import Transitions
from covey.rl.episode_stats import EpisodeStats
from covey.rl.iteration import mask_failed
from covey.rl.learners.advantages import RewardScale, advantages
from covey.rl.replay_store import ReplayStore


def segment(seed, steps=12, envs=3):
    rng = np.random.default_rng(seed)
    seen, following = rng.standard_normal((2, steps, envs, 2), np.float32)
    terminated, truncated = rng.random((2, steps, envs)) < 0.2
    return Transitions(
        seen, seen[..., :1], rng.standard_normal((steps, envs), np.float32), terminated, truncated, following
    )


@given(st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))
def test_an_advantage_is_the_discounted_sum_of_its_episodes_later_errors(seed, discount, trace):
    played = segment(seed)
    value, following = played.observation[..., 0], played.next_observation[..., 0]
    errors = played.reward + discount * following * ~played.terminated - value
    expected = np.zeros_like(errors)
    for t, env in np.ndindex(errors.shape):
        for later in range(t, len(errors)):
            expected[t, env] += (discount * trace) ** (later - t) * errors[later, env]
            if played.terminated[later, env] or played.truncated[later, env]:
                break
    found = jax.jit(advantages)(played, value, following, discount, trace)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_rewards_are_scaled_by_the_spread_that_gymnasium_finds():
    scale, reference, returns = RewardScale.first(3), RunningMeanStd(epsilon=1e-12), np.zeros(3)
    for played in map(segment, range(4)):
        scale = scale.updated(played, 0.9)
        for reward, over in zip(played.reward, played.terminated | played.truncated, strict=True):
            returns = 0.9 * returns + reward
            reference.update(returns)
            returns[over] = 0
    assert scale.scaled(jnp.array([2.0, 1e9])).tolist() == pytest.approx(
        [2 / reference.var**0.5, 10], rel=1e-5
    )


def test_rewards_far_from_zero_keep_their_differences():
    played = segment(0)
    played = played._replace(reward=played.reward + 1000, terminated=played.terminated | True)
    assert len(set(RewardScale.first(3).updated(played, 0.9).scaled(played.reward).ravel().tolist())) == 36


def numbered(start, count):
    numbers = np.arange(start, start + count, dtype=np.float32)
    return Transitions(
        numbers[:, None], numbers[:, None], numbers, numbers < 0, numbers < 0, numbers[:, None]
    )


def test_the_buffer_holds_the_newest_samples_before_and_after_they_are_added():
    replay, total = (
        ReplayStore(numbered(0, 1), 10, jax.sharding.SingleDeviceSharding(jax.devices()[0])).replay,
        0,
    )
    for count in (7, 7, 25, 1):
        fresh, total = numbered(total, count), total + count
        newest = set(range(max(total - 10, 0), total))
        sampled = jax.jit(
            lambda replay, fresh: replay.take(fresh, replay.ages(fresh, jax.random.key(0), (400,)))
        )
        assert set(sampled(replay, fresh).observation[:, 0].tolist()) == newest
        replay = jax.jit(type(replay).added)(replay, fresh)
        assert set(replay.rows.reward[: int(replay.size)].tolist()) == newest


def test_a_saved_buffer_comes_back_whole_even_past_two_to_the_31(monkeypatch):
    monkeypatch.setattr("covey.rl.replay_store._BLOCK_BYTES", 72)  # four rows
    place = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    one, other = (ReplayStore(numbered(0, 3), 10, place) for _ in range(2))
    one.total = 2**31 - 8  # a multiple of the capacity
    for start in range(0, 27, 3):
        before = set(one.blocks())
        one.add(numbered(start, 3))
    assert before & set(one.blocks())
    other.restore(one.arrays() | {k: x for block in one.blocks().values() for k, x in block().items()})
    for store in (one, other):
        store.add(numbered(27, 3))
    np.testing.assert_equal(*(jax.tree.map(np.asarray, store.replay) for store in (one, other)))
    assert other.replay.rows.reward.tolist() == list(range(20, 30))
    assert other.arrays()["replay.total"] == 2**31 + 22


@given(st.integers(0, 1000))
def test_a_masked_segment_holds_only_real_steps_and_no_trace_crosses_a_failure(seed):
    played = segment(seed)
    failed = np.random.default_rng(seed + 1).random(played.reward.shape) < 0.3
    played.reward[failed], played.next_observation[failed | played.terminated] = np.nan, np.nan
    masked = jax.tree.map(np.asarray, jax.jit(mask_failed)(played))
    assert all(np.isfinite(x).all() for x in masked)
    real = set(zip(played.observation[~failed][:, 0], played.reward[~failed], strict=True))
    assert set(zip(masked.observation[..., 0].ravel(), masked.reward.ravel(), strict=True)) == real
    assert masked.truncated[failed].all() and masked.truncated[:-1][failed[1:]].all()
    apart = ~failed & ~np.append(failed[1:], failed[-1:], axis=0)
    np.testing.assert_equal(masked.truncated[apart], played.truncated[apart])


@given(st.integers(0, 1000), st.integers(1, 6))
def test_episode_stats_sum_episodes_across_segments_as_a_plain_loop_does(seed, steps):
    stats, running, expected = EpisodeStats.empty(3, 1), np.zeros((3, 3)), [None] * 3
    for played in (segment(seed + k, steps) for k in range(5)):
        reward, ended = np.where(played.reward > 2, np.nan, played.reward), []
        for t, env in np.ndindex(reward.shape):
            running[env] += reward[t, env], 1, played.action[t, env, 0]
            if played.terminated[t, env]:
                ended.append(running[env].copy())
                running[env] = 0
        succeeded = [one for one in ended if np.isfinite(one[0])]
        expected = np.mean(succeeded, axis=0).tolist() if succeeded else expected
        stats, *counts = stats.after(reward, played.terminated, played.action)
        assert counts == [len(succeeded), len(ended) - len(succeeded)]
        assert list(stats.summary(("part",)).values())[:3] == pytest.approx(expected)
