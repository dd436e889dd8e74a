"""The distributions that learners explore with, against SciPy's."""

import numpy as np
import pytest
from scipy import special, stats

from covey.control.envs import spaces
from covey.control.policy.distributions import (
    ActionNoise,
    Bernoulli,
    Categorical,
    Gaussian,
    Greedy,
    Jittered,
    Randomised,
    Squashed,
)
from covey.control.policy.heads import make_head
from toys import ACTIONS

DRAWS = 20_000


def head(name, squash=False):
    return make_head(spaces.action_space(ACTIONS[name]), squash, 0)


def drawn(exploration, head, outputs, features=None):
    rng, outputs = np.random.default_rng(0), np.tile(outputs, (DRAWS, 1))
    noise = ActionNoise(rng.standard_normal(outputs.shape), rng.random((DRAWS, head.outputs + 1)))
    return outputs, *exploration.draw(head, outputs, features, noise)


def test_a_gaussian_keeps_the_action_that_it_drew_and_scores_it_as_scipy_does():
    std, box = np.array([0.5, 3.0]), head("double", squash=True)
    outputs, action, choice = drawn(gaussian := Gaussian(np.log(std)), box, [0.2, -1])
    assert action.std(axis=0) == pytest.approx(std, rel=0.03)
    np.testing.assert_allclose(choice, np.tanh(action))
    np.testing.assert_equal(drawn(Randomised(gaussian, 0), box, [0.2, -1])[2], choice)
    reference = stats.norm([0.2, -1], std)
    np.testing.assert_allclose(gaussian.log_prob(box, outputs, action), reference.logpdf(action).sum(axis=1))
    np.testing.assert_allclose(gaussian.entropy(box, outputs), reference.entropy().sum())


@pytest.mark.parametrize("name", ["discrete", "multidiscrete"])
def test_categories_are_drawn_and_scored_by_each_elements_own_softmax(name):
    choice = head(name)
    logits = np.random.default_rng(1).standard_normal(choice.outputs)
    chances = [special.softmax(own) for own in np.split(logits, choice.firsts[1:])]
    outputs, action, _ = drawn(Categorical(), choice, logits)
    for picks, own in zip(action.T, chances, strict=True):
        assert np.bincount(picks) / DRAWS == pytest.approx(own, abs=0.015)
    expected = sum(np.log(own[picks]) for picks, own in zip(action.T, chances, strict=True))
    np.testing.assert_allclose(Categorical().log_prob(choice, outputs, action), expected)
    np.testing.assert_allclose(Categorical().entropy(choice, outputs), sum(map(stats.entropy, chances)))


def test_switches_are_drawn_and_scored_as_scipy_does():
    logits = np.array([-2, 0, 0.5, 3])
    reference, binary = stats.bernoulli(special.expit(logits)), head("binary")
    outputs, action, _ = drawn(Bernoulli(), binary, logits)
    assert action.mean(axis=0) == pytest.approx(reference.mean(), abs=0.015)
    np.testing.assert_allclose(
        Bernoulli().log_prob(binary, outputs, action), reference.logpmf(action).sum(axis=1)
    )
    np.testing.assert_allclose(Bernoulli().entropy(binary, outputs), reference.entropy().sum())


def test_a_squashed_density_follows_the_change_of_variables_and_stays_finite():
    squashed, normal = Squashed(np.ones((1, 1)), np.array([-1.5])), np.array([[-1.0], [0.3], [200]])
    action, log_prob = squashed.with_log_prob(np.full((3, 1), 0.4), np.ones((3, 1)), normal)
    expected = stats.norm(0.4, np.exp(-0.5)).logpdf(np.arctanh(action[:2])) - np.log(1 - action[:2] ** 2)
    np.testing.assert_allclose(log_prob[:2], expected[:, 0])
    assert np.isfinite(log_prob[2])


def test_random_actions_are_uniform_and_noise_is_in_the_units_of_the_range():
    _, picks, _ = drawn(Randomised(Greedy(), 0.3), head("discrete"), [0, 1.0, 0])
    assert np.bincount(picks[:, 0]) / DRAWS == pytest.approx([0.1, 0.8, 0.1], abs=0.01)
    box = head("scalar")  # from 2 to 6
    assert (
        stats.kstest(box.emit(drawn(Randomised(Jittered(0), 1), box, [0.0])[2]), "uniform", (2, 4)).pvalue
        > 0.01
    )
    assert box.emit(drawn(Jittered(0.1), box, [0.0])[2]).std() == pytest.approx(0.2, rel=0.03)
    beyond = drawn(Jittered(0.1), box, [50.0])[1]
    assert beyond.max() == 1 and (beyond < 1).mean() == pytest.approx(0.5, abs=0.02)
