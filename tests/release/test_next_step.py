"""A stored control run takes the same next step as it did under the version that stored it."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import covey
from projects import FORMAT_1

# Each run's weights after step 3, as the version that wrote format 1 trained them.
WEIGHTS = load_file(FORMAT_1 / "step-3.safetensors")
QUICK = ("es", "ppo")


@pytest.mark.parametrize(
    "family",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in sorted(WEIGHTS)],
)
def test_the_next_step_gives_the_same_weights(project, family):
    run = covey.resume(project / family, {"budget.steps": 3}, progress=False)
    np.testing.assert_allclose(covey.load(run).weights, WEIGHTS[family], rtol=1e-5, atol=1e-6)
