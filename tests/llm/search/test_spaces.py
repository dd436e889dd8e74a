import math

import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given

import tiny
from covey.llm.search.noise_table import NoiseTable
from covey.llm.trainers.fitness_shaping import shaped
from runs import slow

every_method = pytest.mark.parametrize("method", ["lora-es", "lowrank-es", "full-es"])


def test_noise_is_standard_normal_and_unrelated_across_seeds_steps_directions_and_tensors():
    sources = [NoiseTable(seed, torch.device("cpu")) for seed in (0, 1)]
    keys = [(0, (1, 0, 0)), (1, (0, 0, 0)), (0, (0, 0, 0)), (0, (0, 1, 0)), (0, (0, 0, 1))]
    draws = torch.empty(len(keys), 2**21)
    for out, (seed, key) in zip(draws, keys, strict=True):
        sources[seed].add(None, 1.0, key, out)
    blocks = draws.view(-1, 2**20)
    assert (torch.corrcoef(blocks) - torch.eye(len(blocks))).abs().max() < 0.005
    assert scipy.stats.kstest(draws[0, :100_000].numpy(), "norm").pvalue > 0.01


def searched(model, network):
    """What the space searches, as tensors by name."""
    if model.adapter:
        return {(name, i): pair[i].clone() for name, pair in model.adapter.factors.items() for i in (0, 1)}
    return {name: model.weight(name, network).clone() for name in network.parameters}


def member_tensors(members, model, network):
    """The first member's copies of the trained tensors."""
    if model.adapter:
        return {
            (name, i): pair[i][0].clone() for name, pair in members.adapters.factors.items() for i in (0, 1)
        }
    tensors = searched(model, network) | {name: x.clone() for name, x in members.weights.items()}
    for name, (down, up) in members.adapters.factors.items() if members.adapters else ():
        change = members.adapters.scale * up[0].T @ down[0]
        tensors[f"{name}.weight"] += change.T if network.linears[name].transposed else change
    return tensors


@every_method
def test_a_members_noise_is_unrelated_across_tensors_and_across_swapped_seeds_and_steps(llama, method):
    noises = []
    for seed, step in ((0, 1), (1, 0)):
        changes = {"seed": seed} | ({} if method == "full-es" else {"method.rank": 16})
        task, trainer = tiny.opened(tiny.recipe(llama, method=method), changes)
        trainer.restore({"step": np.array(step)})
        model, network = trainer.model(), task.engine.network
        mean, member = searched(model, network), member_tensors(trainer.members([0]), model, network)
        for name in ("model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"):
            key = (name, 1) if model.adapter else f"{name}.weight"
            noises.append((member[key] - mean[key]).flatten())
    assert (torch.corrcoef(torch.stack(noises)) - torch.eye(4)).abs().max() < 0.15


@every_method
@pytest.mark.parametrize(("layout", "mirrored"), [("llama", True), ("gpt2", False)])
def test_the_update_is_lr_times_the_mean_of_z_scores_times_noise(tmp_path, method, layout, mirrored):
    changes = {
        "method.mirrored": mirrored,
        "method.shaping": "z-score",
        "method.sigma": 0.04,
        "method.lr": 0.3,
    }
    changes |= {} if method == "full-es" else {"method.rank": 3}
    task, trainer = tiny.opened(tiny.recipe(tiny.save(tmp_path, layout), method=method), changes)
    trainer.step()
    model, network = trainer.model(), task.engine.network
    before = searched(model, network)
    noises = []
    for member in range(6):
        tensors = member_tensors(trainer.members([member]), model, network)
        noises.append({name: (tensors[name] - before[name]) / 0.04 for name in before})
    moved = torch.cat([x.flatten() for x in noises[0].values() if x.any()])
    assert moved.std() == pytest.approx(1, abs=0.1)
    assert all(torch.allclose(noises[0][name], -noises[1][name], atol=1e-4) for name in before) == mirrored

    result = trainer.score(range(6))
    z = scipy.stats.zscore(np.reshape([episode.reward for episode in result.episodes], (6, 2)).mean(axis=1))
    trainer.update(trainer.reduce(result).update)
    for name, after in searched(trainer.model(), network).items():
        expected = before[name] + 0.3 * sum(z[i] * noises[i][name] for i in range(6)) / 6
        torch.testing.assert_close(after, expected, atol=1e-4, rtol=0)


def test_rank_one_noise_makes_an_update_of_higher_rank(llama):
    task, trainer = tiny.opened(tiny.recipe(llama, method="lowrank-es"), {"method.population": 24})
    trainer.step()
    name = "model.layers.0.mlp.up_proj.weight"
    change = trainer.model().weights[name] - task.engine.network.base(name)
    assert torch.linalg.matrix_rank(change, atol=1e-5) > 4


def test_full_es_leaves_a_vision_tower_alone(tmp_path):
    _, trainer = tiny.opened(tiny.recipe(tiny.save(tmp_path, "gemma3"), method="full-es"))
    names = trainer.members([0]).weights
    assert names
    assert all("language_model" in name for name in names)


def test_a_new_adapter_starts_as_pefts_does(llama):
    _, trainer = tiny.opened(tiny.recipe(llama), {"method.rank": 16})
    adapter = trainer.model().adapter
    assert (adapter.rank, adapter.alpha, len(adapter.factors)) == (16, 32, 3 * 7)
    for down, up in adapter.factors.values():
        assert not up.any()
        assert 0.95 < down.abs().max() * math.sqrt(down.shape[1]) <= 1


@every_method
@pytest.mark.parametrize(("layers", "chosen"), [(2, {1, 2}), ([0, -1], {0, 2})])
def test_only_the_chosen_modules_and_layers_change(llama, method, layers, chosen):
    changes = {
        "method.layers": layers,
        "method.targets": "q_proj,mlp.up_proj",
        "method.sigma": 0.2,
        "method.prompts": 12,
    }
    task, trainer = tiny.opened(tiny.recipe(llama, method=method), changes)
    trainer.step()
    assert trainer.model().merged(task.engine.network).weights.keys() == {
        f"model.layers.{layer}.{name}.weight"
        for layer in chosen
        for name in ("self_attn.q_proj", "mlp.up_proj")
    }


@pytest.mark.parametrize("method", [slow("lora-es"), "lowrank-es", "full-es"])
def test_a_hundred_steps_at_lr_0_in_bfloat16_change_no_bit(llama, method):
    changes = {"model.dtype": "bfloat16", "method.lr": 0, "method.population": 2, "task.max_tokens": 1}
    task, trainer = tiny.opened(tiny.recipe(llama, method=method), changes)
    for _ in range(100):
        trainer.step()
    network = task.engine.network
    network.set_weights(trainer.model().merged(network).weights)
    for name, weight in tiny.reference(llama, dtype=torch.bfloat16).named_parameters():
        assert torch.equal(network.parameters[name], weight)


@pytest.mark.parametrize("method", ["lowrank-es", "full-es"])
def test_updates_too_small_for_bfloat16_are_kept(llama, method):
    task, trainer = tiny.opened(
        tiny.recipe(llama, method=method), {"model.dtype": "bfloat16", "method.lr": 1e-5}
    )
    trainer.step()
    name = "model.layers.0.mlp.up_proj.weight"
    assert (trainer.model().weights[name] != task.engine.network.base(name).float()).float().mean() > 0.95


REWARDS = st.lists(st.lists(st.integers(-5, 5), min_size=3, max_size=3), min_size=2, max_size=12).map(
    lambda rows: np.array(rows, float)
)


@given(REWARDS, st.sampled_from([1e-200, 0.35, 1e200]))
def test_shaping_matches_its_definition_at_any_scale(rewards, scale):
    fitness = rewards.mean(axis=1)
    if np.ptp(rewards.sum(axis=1)) == 0:
        assert not shaped(rewards * 0.25, "z-score").any()
        return
    centred = rewards - rewards.mean(axis=0)
    assert shaped(rewards * scale, "z-score") == pytest.approx(scipy.stats.zscore(fitness), abs=1e-9)
    assert shaped(rewards * scale, "per-prompt") == pytest.approx(
        centred.mean(axis=1) / centred.std(), abs=1e-9
    )
    assert shaped(rewards, "ranks") == pytest.approx(
        scipy.stats.zscore(scipy.stats.rankdata(fitness)), abs=1e-9
    )


@pytest.mark.parametrize("shaping", ["z-score", "ranks", "per-prompt"])
def test_a_failure_ranks_last_and_is_never_zero(shaping):
    weights = shaped(np.array([[-3.0, -5], [np.nan, -1], [-1, -2]]), shaping)
    assert weights[1] < weights[0] < weights[2]
    weights = shaped(np.array([[np.nan, np.nan, 9], [1, np.nan, 1], [np.nan, 2, 5]]), shaping)
    assert weights[0] < weights[1] < weights[2]


@pytest.mark.parametrize("shaping", ["z-score", "ranks", "per-prompt"])
def test_rewards_that_differ_only_by_rounding_move_nothing(shaping):
    assert not shaped(np.array([[0.1, 0.2, -0.3], [-0.3, 0.2, 0.1], [0.2, -0.3, 0.1]]), shaping).any()


def test_members_whose_rewards_tie_share_a_rank():
    weights = shaped(np.array([[0.1, 0.2, 0.3], [0.3, 0.2, 0.1], [1, 1, 1]]), "ranks")
    assert weights[0] == weights[1]
