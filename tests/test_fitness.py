import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from covey.fitness import centered_ranks, failures_last, is_flat

values = st.one_of(st.integers(-3, 3).map(float), st.floats(-1e9, 1e9), st.just(np.nan), st.just(np.inf))
populations = st.lists(values, min_size=2, max_size=12).map(np.array)


@given(populations)
def test_ranks_are_scipys_with_failures_last(fitness):
    expected = rankdata(np.where(np.isfinite(fitness), fitness, -np.inf)) - 1
    np.testing.assert_allclose(centered_ranks(fitness), expected / (len(fitness) - 1) - 0.5, atol=1e-12)


@given(populations)
def test_failures_go_below_everyone_and_the_rest_stay(fitness):
    filled, finite = failures_last(fitness), np.isfinite(fitness)
    assert np.isfinite(filled).all()
    assert (filled[finite] == fitness[finite]).all()
    assert (filled[~finite, None] < fitness[finite]).all()


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("fitness", "flat"),
    [
        ([0.0, 0.0], True),
        ([0.35, sum([0.05] * 7)], True),
        ([np.nan, np.nan], True),
        ([1e-20, 2e-20], False),
        ([1000.0, 1000.1], False),
        ([1.0, np.nan], False),
    ],
)
def test_flat_allows_for_rounding_only(xp, fitness, flat):
    assert bool(is_flat(xp.asarray(fitness))) is flat
