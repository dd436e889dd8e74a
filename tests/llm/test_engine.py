"""The PyTorch engine: its layouts, its batching, and the work that it saves."""

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given, settings

import tiny
from covey.llm import engine as engine_module
from covey.llm import hub
from covey.llm.engine import Engine, Limits, Members, Request
from members import answer, merged, population, prompts


def load(folder, rows=64, memory=2**30, device="cpu"):
    network = hub.load_network(str(folder), None, "float32", None, torch.device(device))
    return Engine(network, {tiny.EOS, tiny.END}, Limits(rows, memory))


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("layout", hub.LAYOUTS)
def test_each_member_replies_as_transformers_does_on_its_merged_weights(layout, device, tmp_path):
    folder = tiny.save(tmp_path, layout)
    engine, base = load(folder, rows=5, device=device), tiny.reference(folder)
    for layers in (None, [1]):
        members = population(engine.network, 3, layers)
        rows = [(member, prompt, 10) for member in range(3) for prompt in prompts([1, 6, 19])]
        completions = answer(engine, members, rows)
        models = [merged(base, members, member) for member in range(3)]
        for (member, prompt, limit), completion in zip(rows, completions, strict=True):
            assert completion.tokens == tiny.greedy(models[member], prompt, limit)
            logits = models[member](torch.tensor([prompt + completion.tokens])).logits[
                0, len(prompt) - 1 : -1
            ]
            expected = logits.log_softmax(-1)[range(len(logits)), completion.tokens]
            assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-3)
        assert len({str([c.log_probs for c in completions[i : i + 3]]) for i in (0, 3, 6)}) == 3


@pytest.fixture(scope="module")
def shared(llama):
    engine = load(llama)
    members = population(engine.network, 8, layers=2)
    return engine, members, [merged(tiny.reference(llama), members, member) for member in range(8)]


@settings(max_examples=20)
@given(
    rows=st.lists(
        st.tuples(st.integers(0, 7), st.integers(1, 70), st.integers(1, 8)), min_size=1, max_size=8
    ),
    chunk=st.integers(1, 8),
    slots=st.integers(1, 8),
    pass_tokens=st.sampled_from([7, 4096]),
)
def test_the_layout_of_the_batch_changes_no_reply(shared, rows, chunk, slots, pass_tokens):
    engine, members, models = shared
    engine.limits = Limits(chunk, slots * engine.network.row_bytes(64))
    rows = [(member, prompts([length])[0], limit) for member, length, limit in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine_module, "_PASS_TOKENS", pass_tokens)
        replies = [completion.tokens for completion in answer(engine, members, rows)]
    assert replies == [tiny.greedy(models[member], prompt, limit) for member, prompt, limit in rows]


def watched(module):
    tokens = []
    module.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].shape[1]))
    return tokens


def test_nothing_is_computed_twice_or_for_padding(llama):
    engine = load(llama)
    network = engine.network
    lower, upper, head = map(watched, (network.layers[1].mlp, network.layers[2].mlp, network.module.lm_head))
    rows = [(member, prompt, 1) for member in range(4) for prompt in ([0, 7, 8, 9, 10], [0, 7, 11])]
    answer(engine, population(network, 4, layers=1), rows)
    assert (lower, upper, head) == ([6], [4 * 6], [8])


def test_finished_rows_leave_and_waiting_ones_join(llama):
    engine = load(llama, rows=4)
    engine.stops = frozenset()
    sizes = watched(engine.network.module.lm_head)
    answer(engine, population(engine.network, 12), [(m, [0, 7], 12 if m == 0 else 2) for m in range(12)])
    assert (sum(sizes), max(sizes)) == (12 + 11 * 2, 4)
    assert len(sizes) <= 16  # in fixed batches of four, the short rows would also wait for the long one


def test_a_later_turn_reuses_the_cache(llama):
    engine = load(llama)
    engine.stops = frozenset()
    tokens, (prompt,) = watched(engine.network.layers[0].mlp), prompts([30])

    def again(first):
        return Request(0, prompt + first.tokens + [9, 9], 1, lambda _: None)

    engine.generate(Members({}), [Request(0, prompt, 2, again)])
    assert tokens == [30, 1, 3]
