"""Results merge to the same bits wherever the population was cut, and stay small."""

import itertools
import pickle

import numpy as np
import pytest

from covey.control.es.results import ControlResult
from covey.control.policy.normalizer import Moments
from covey.control.rollout.types import Episodes
from covey.run.protocols import merge_results


def population(members, each, features=3):
    """A function that scores members. Some episodes fail, and feature 0 is constant."""
    rng, count = np.random.default_rng(members), members * each
    reward, length = rng.normal(size=count), rng.integers(1, 1000, count)
    mean, m2 = 1e6 + rng.normal(size=(count, features)), rng.random((count, features)) * length[:, None]
    mean[:, 0], m2[:, 0] = 0.1, 0
    failed = rng.random(count) < 0.3
    failed[-1] = False
    reward[failed], mean[failed], m2[failed] = np.nan, np.inf, np.nan

    def episodes(part):
        rows = slice(part.start * each, part.stop * each)
        return Episodes(reward[rows], length[rows], np.zeros((count, 0))[rows], mean[rows], m2[rows])

    return lambda part: ControlResult.of(part, episodes(part)), episodes(range(members))


@pytest.mark.parametrize(("members", "each"), [(2, 1), (7, 3), (16, 2), (101, 1), (50, 5)])
def test_neither_the_cuts_nor_the_order_of_arrival_change_a_bit(members, each):
    score, episodes = population(members, each)
    expected, rng = score(range(members)).merged_into(Moments.empty(3)), np.random.default_rng(0)
    for share in np.linspace(0, 1, 20):
        cuts = [0, *(cut for cut in range(1, members) if rng.random() < share), members]
        parts = [score(range(*ends)) for ends in itertools.pairwise(cuts)]
        result = merge_results(parts[index] for index in rng.permutation(len(parts)))
        assert result.members == range(members)
        np.testing.assert_equal(result.episodes.reward, episodes.reward)
        np.testing.assert_equal(result.merged_into(Moments.empty(3)), expected)

    at_once = episodes.merged_into(Moments.empty(3))
    assert (expected.seen, expected.mean[0], expected.m2[0]) == (at_once.seen, 0.1, 0)
    np.testing.assert_allclose(expected.mean, at_once.mean, rtol=1e-14)
    np.testing.assert_allclose(expected.m2, at_once.m2, rtol=1e-8)


def test_a_result_does_not_grow_with_members_times_features():
    score, episodes = population(1000, 1, features=300)
    assert len(pickle.dumps(score(range(1, 999)))) < len(pickle.dumps(episodes)) / 30


def test_parts_with_a_gap_are_refused():
    score, _ = population(7, 1)
    with pytest.raises(ValueError, match="too many values"):
        merge_results([score(range(3)), score(range(4, 7))])
