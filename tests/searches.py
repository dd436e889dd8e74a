"""Starting and reading searches in tests."""

from functools import cache

import numpy as np

from covey import catalog
from covey.evolution.search import Search

POPULATION = 16


def strategy(name, size, **settings):
    return catalog.method_class(name)(name=name, **{"population": POPULATION} | settings).fitted(size)


@cache  # a search never changes, and compiling one is most of a test's time
def start(name, size, seed=0, mean=0.0, **settings):
    return Search(strategy(name, size, **settings), np.full(size, mean, np.float32), seed)


def members(search, population=POPULATION):
    return search.members(np.arange(population)).astype(np.float64)
