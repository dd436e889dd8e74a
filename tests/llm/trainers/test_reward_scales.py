"""The language methods take the same steps whatever the unit and the zero of the reward."""

import numpy as np
import pytest
import torch
from scipy.stats import rankdata, zscore

import tiny
from covey.llm.rollout.episodes import Episode
from covey.llm.settings.dapo import Dapo
from covey.llm.trainers import dapo_loss
from covey.llm.trainers.fitness_shaping import shaped
from runs import slow

SCALES = [(1e-15, 0), (1e12, -1), (1e-6, 1e11), (1, -1e9)]  # the unit, and the offset in that unit


def trained(llama, method, changes, unit, offset):
    tables = tiny.recipe(llama, "Rescaled", method, unit=unit, offset=offset)
    task, trainer = tiny.opened(tables, {f"method.{key}": x for key, x in changes.items()})
    sigma = trainer.probe()["probe/sigma"] if "sigma" in changes else None
    before = flat(trainer.model())
    for _ in range(2):
        trainer.step()
    task.close()
    after = flat(trainer.model())
    assert not torch.equal(before, after)
    return sigma, after


def flat(model):
    tensors = model.weights | (model.adapter.tensors() if model.adapter else {})
    return torch.cat([torch.zeros(0), *(x.flatten().float() for x in tensors.values())])


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("lora-es", {"prompts": 3}),
        ("lowrank-es", {"prompts": 3, "shaping": "ranks"}),
        slow("full-es", {"prompts": 3, "shaping": "per-prompt"}),
        slow("quantized-es", {"prompts": 3}),
        ("dapo", {"overlong": 0.5}),
        ("dapo", {"preset": "grpo"}),
        slow("joint", {}),
        slow("lora-es", {"sigma": "auto", "population": 8, "prompts": 6}),
    ],
)
def test_the_steps_are_those_on_rewards_of_0_and_1(llama, method, changes):
    sigma, expected = trained(llama, method, changes, 1, 0)
    for unit, offset in SCALES:
        chosen, weights = trained(llama, method, changes, unit, offset)
        assert chosen == sigma
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("unit", "offset"), [*SCALES, (3.7e-200, 2), (6.1e200, 0), (4e-4, 0)])
def test_weights_and_advantages_are_standard_scores(unit, offset):
    plain = np.random.default_rng(0).integers(0, 3, (16, 4)).astype(float)
    rewards, totals = unit * (plain + offset), plain.sum(axis=1)
    np.testing.assert_allclose(shaped(rewards, "z-score"), zscore(totals), atol=1e-4)
    np.testing.assert_allclose(shaped(rewards, "ranks"), zscore(rankdata(totals)), atol=1e-4)
    groups = [[Episode(reward=x) for x in column] for column in rewards.T]
    found = [dapo_loss.advantages(x, Dapo(overlong=0), 9, dapo_loss.reward_unit(groups)) for x in groups]
    np.testing.assert_allclose(found, zscore(plain, ddof=1).T, atol=3e-3)
