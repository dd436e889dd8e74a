"""How rewards are converted for a learner."""

import numpy as np
import pytest

from covey.rl.learners.off_policy import CRITICS_BAND
from covey.rl.units import Lengths, Units

STEPS, ENVS = 50, 2


def units_after(rewards, lengths=(10, 10)):
    """`rewards` are [segments, steps, environments]. Each environment terminates at a length of its own."""
    units = Units(Lengths(np.zeros(ENVS, np.int64)), np.zeros(1))
    ends = np.arange(1, len(rewards) * STEPS + 1)[:, None] % np.array(lengths) == 0
    for reward, over in zip(rewards, ends.reshape(-1, STEPS, ENVS), strict=True):
        units = units.after(CRITICS_BAND, reward, over, over)
    return units


def normal(segments=40):
    return np.random.default_rng(0).normal(size=(segments, STEPS, ENVS))


@pytest.mark.parametrize("rewards", [normal(), 5 * normal() - 6, np.ones_like(normal()), 0 * normal()])
def test_ordinary_rewards_are_left_alone(rewards):
    assert units_after(rewards).conversion == (0, 1)


@pytest.mark.parametrize("unit", [1e-12, 1e-3, 1e3, 1e9])
@pytest.mark.parametrize("offset", [0, -1e6])
def test_other_rewards_become_standard(unit, offset):
    rewards = unit * (normal() + offset)
    units = units_after(rewards)
    converted = (rewards - units.shift) / units.unit
    assert converted.mean() == pytest.approx(0, abs=0.3)
    assert converted.std() == pytest.approx(1, abs=0.3)


def test_rewards_are_not_shifted_where_that_would_change_the_pay_for_surviving():
    units = units_after(normal() + 1e6, lengths=(70, 130))
    assert units.shift == 0
    assert units.unit == pytest.approx(1e6, rel=1e-3)


def test_a_rare_reward_that_comes_late_is_converted_and_is_not_huge():
    rewards = 0 * normal()
    rewards[-1, -1, 0] = 1e-9
    assert 1 <= 1e-9 / units_after(rewards).unit <= 10.001


def test_failed_steps_do_not_count():
    rewards = normal()
    rewards[0], rewards[5, 3] = np.nan, np.nan
    statistics = units_after(rewards).rewards
    assert (statistics.mean, statistics.variance) == pytest.approx((np.nanmean(rewards), np.nanvar(rewards)))
