"""Strategies that are told of members they did not make, and the GA's operators for ERL."""

import numpy as np
import pytest

from covey.evolution.search import Search
from searches import POPULATION, members, strategy

SIZE, FITNESS = 5, np.random.default_rng(0).permutation(POPULATION).astype(float)


def replacing(name, **settings):
    return Search(strategy(name, SIZE, **settings), np.ones(SIZE, np.float32), 0, replacing=True)


@pytest.mark.parametrize("name", ["ga", "cem", "vanilla-es", "openes"])
def test_its_own_members_give_the_usual_step(name):
    search, usual = replacing(name), Search(strategy(name, SIZE), np.ones(SIZE, np.float32), 0)
    told = search.told(FITNESS, members(search).astype("f"))
    assert members(told) == pytest.approx(members(usual.told(FITNESS)), abs=1e-5)


def test_cem_is_refitted_to_the_weights_that_were_scored():
    scored = np.random.default_rng(1).normal(3, 1, (POPULATION, SIZE)).astype("f")
    told = replacing("cem", floor=0).told(FITNESS, scored)
    elites, weights = scored[np.argsort(-FITNESS)[:8]], np.log(9) - np.log(np.arange(1, 9))
    assert told.mean == pytest.approx(np.average(elites, 0, weights), rel=1e-5)
    assert told.sigma == pytest.approx(np.sqrt(np.average((elites - 1) ** 2, 0, weights)).mean(), rel=0.02)
    assert (replacing("ga").told(FITNESS, scored).mean == elites[0]).all()


def test_relative_mutation_touches_a_tenth_in_proportion_to_their_size():
    ga = strategy("ga", 20_000, mutation="relative", sigma=0.1)
    first = Search(ga, np.full(20_000, 100, np.float32), 0, replacing=True)
    assert members(first)[1:].std() == pytest.approx(0.1, rel=0.02)
    children = members(first.told(FITNESS, np.full((POPULATION, 20_000), 100, np.float32)))[1:]
    changes, redrawn = (children - 100)[children != 100], abs(children) < 5
    assert len(changes) / children.size == pytest.approx(0.1, rel=0.03)
    assert redrawn.mean() == pytest.approx(0.005, rel=0.15)
    assert np.percentile(abs(changes), 45) == pytest.approx(6.745, rel=0.05)  # the median of the usual 90%


def test_crossover_keeps_neurons_whole():
    ga = strategy("ga", 12, crossover=1, crossover_unit="neuron", sigma=1e-9, tournament=1).fitted(
        12, [(3, 4)]
    )
    parents = np.repeat(np.arange(1.0, POPULATION + 1, dtype="f")[:, None], 12, axis=1)
    search = Search(ga, np.zeros(12, np.float32), 0, replacing=True).told(FITNESS, parents)
    children = members(search).round().reshape(-1, 3, 4)
    assert (children == children[:, :1]).all() and (children != children[..., :1]).any()
