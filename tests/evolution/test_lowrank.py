"""Low-rank noise, against NumPy's linear algebra."""

import numpy as np
import pytest

import covey
from covey import UsageError
from covey.evolution.openes import OpenEs
from covey.evolution.search import Search
from runs import recipe, rows, train

MATRICES = [(30, 20), (21, 10)]


def start(rank, population):
    strategy = OpenEs(name="openes", population=population, sigma=0.5, rank=rank, l2=0)
    search = Search(strategy.fitted(810, MATRICES), np.zeros(810, np.float32), 0)
    return search, search.members(np.arange(population))


@pytest.mark.parametrize("rank", [1, 3])
def test_members_have_that_rank_and_the_spread_of_dense_noise(rank):
    _, members = start(rank, 4000)
    for matrix in (members[0, :600].reshape(30, 20), members[0, 600:].reshape(21, 10)):
        assert np.linalg.matrix_rank(matrix, tol=1e-4) == rank
    assert (members[::2] == -members[1::2]).all()
    np.testing.assert_allclose(np.cov(members[::2].T / 0.5), np.eye(810), atol=0.3)
    assert members.std() == pytest.approx(0.5, rel=0.02)


def test_the_update_follows_the_members_and_has_full_rank():
    search, members = start(1, 8000)  # more than one block
    fitness = np.random.default_rng(0).permutation(8000) / 7999 - 0.5
    gradient = search.told(fitness).arrays()["search.own.mu"] / 0.1
    np.testing.assert_allclose(gradient, fitness @ members / 0.5 / 8000, atol=1e-6)
    assert np.linalg.matrix_rank(gradient[:600].reshape(30, 20)) == 20


def test_it_learns_on_the_host_too():
    history = rows(train(recipe("Bandit", steps=40, method="openes"), "run", {"method.rank": 1}))
    assert history[-1]["eval/reward"] > history[0]["eval/reward"] / 5


def test_it_needs_layers():
    with pytest.raises(UsageError, match="MLP"):
        covey.maximize(sum, [0.0], method="openes", rank=1)
