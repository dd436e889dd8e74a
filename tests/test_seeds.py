from hypothesis import given
from hypothesis import strategies as st

from covey import seeds


@given(st.integers(0, 2**63 - 1), st.integers(0, 2**40))
def test_training_never_sees_an_evaluation_seed(seed, step):
    training, evaluation = seeds.training_seeds(seed, step, 5), seeds.evaluation_seeds(seed, 5)
    assert 0 <= evaluation.min() <= evaluation.max() < training.min() <= training.max() < 2**31
    assert len({*training, *evaluation}) == 10


def test_another_evaluation_seed_shares_no_episode():
    assert not {*seeds.evaluation_seeds(0, 100_000)} & {*seeds.evaluation_seeds(1, 100_000)}
