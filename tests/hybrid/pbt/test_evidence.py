"""When the scores bear out a replacement."""

import numpy as np
import pytest

from covey.hybrid.pbt.evidence import Evidence
from covey.hybrid.pbt.pbt import Roster
from hybrids import method_of
from runs import ROOT

PRESENT = Roster(np.arange(2), np.array([[1.0], [2.0]]), np.zeros((2, 1)))
PROPOSED = Roster(np.array([1, 1]), np.array([[2.2], [2.0]]), np.array([[0.3], [0.0]]))


def gathered(gaps, rng=None):
    """Member 0 trails member 1 by these gaps, on start states whose rewards differ far more."""
    evidence = Evidence.empty(3, 2, 4)
    for gap in gaps:
        starts, chance = np.array([0, 500, 1000, 1500]), rng.normal(0, 1, (2, 4)) if rng else 0
        evidence = evidence.added(starts + np.array([[0.0], [gap]]) + chance)
    return evidence


def is_replaced(evidence, failed=False):
    roster = evidence.upheld(PROPOSED, PRESENT, np.array([failed, False]))
    np.testing.assert_equal(roster, PROPOSED if roster.parents[0] else PRESENT)
    return bool(roster.parents[0])


@pytest.mark.parametrize(
    ("gaps", "replaced"),
    [([5, 6, 7], True), ([-9, 5, 6, 7], True), ([6, 7], False), ([7, 6, 5], False), ([5, -1, 30], False)],
)
def test_a_member_must_trail_for_long_enough_and_not_be_catching_up(gaps, replaced):
    assert is_replaced(gathered(gaps)) == replaced


def test_chance_seldom_replaces_an_equal():
    rng = np.random.default_rng(0)
    assert sum(is_replaced(gathered([0, 0, 0], rng)) for _ in range(500)) <= 5
    assert sum(is_replaced(gathered([2, 3, 4], rng)) for _ in range(500)) > 450


def test_a_new_copy_is_safe_and_a_failed_member_is_not():
    evidence = gathered([5, 6, 7]).after(PROPOSED.parents).added(np.array([[0.0] * 4, [9.0] * 4]))
    assert not is_replaced(evidence)
    assert is_replaced(evidence, failed=True)


def test_only_the_shipped_rules_wait_by_default():
    own = f"{ROOT}/examples/follow_the_leader.py:FollowTheLeader"
    assert [method_of(name).patience for name in ("pbt", "pbt-cso", own)] == [3, 3, 0]
