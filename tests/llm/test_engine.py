import copy
import random
from collections import Counter

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given, settings

import tiny
from covey.llm import engine as engine_module
from covey.llm import hub
from covey.llm.adapters import Adapters
from covey.llm.engine import Engine, Limits, Members, Request


def load(folder, rows=64, memory=2**30, device="cpu"):
    network = hub.load_network(str(folder), None, "float32", None, torch.device(device))
    return Engine(network, {tiny.EOS, tiny.END}, Limits(rows, memory))


def population(network, members, layers=None):
    torch.manual_seed(1)
    factors = {}
    for name in network.choose_linears(None, layers):
        sides = (network.linears[name].inputs, network.linears[name].outputs)
        factors[name] = tuple(0.2 * torch.randn(members, 2, side).to(network.device) for side in sides)
    return Members({}, Adapters(factors, 0.7))


def merged(base, members, member):
    model = copy.deepcopy(base)
    for name, (down, up) in members.adapters.factors.items():
        module, change = model.get_submodule(name), 0.7 * (up[member].T @ down[member]).cpu()
        module.weight.data += change if isinstance(module, torch.nn.Linear) else change.T
    return model


def prompts(lengths, seed=0):
    """Of these lengths, and all with the same first three tokens."""
    rng = random.Random(seed)
    return [([tiny.BOS, 7, 8] + [rng.randrange(6, tiny.VOCABULARY) for _ in range(n)])[:n] for n in lengths]


def answer(engine, members, rows, **options):
    """The completion of each (member, prompt, max_tokens)."""
    done = {}

    def keep(index):
        return lambda completion: done.__setitem__(index, completion)

    engine.generate(members, [Request(*row, keep(i), **options) for i, row in enumerate(rows)])
    return [done[i] for i in range(len(rows))]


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


@pytest.mark.parametrize("slots", [1, 3, 100])
@pytest.mark.parametrize("rewrites", [False, True])
def test_later_turns_match_a_fresh_run(shared, slots, rewrites):
    engine, members, models = shared
    engine.limits = Limits(100, slots * engine.network.row_bytes(64))
    turns = []

    def ask(member, prompt, left):
        def then(completion):
            turns.append((member, prompt, completion.tokens))
            history = prompt[:4] + prompt[6:] if rewrites else prompt + completion.tokens
            return ask(member, history + prompts([25], left)[0], left - 1) if left else None

        return Request(member, prompt, 3 + member, then)

    engine.generate(members, [ask(member, prompts([9])[0], 2) for member in range(4)])
    assert len(turns) == 12
    for member, prompt, reply in turns:
        assert reply == tiny.greedy(models[member], prompt, 3 + member)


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


def test_a_member_that_gives_nan_fails_alone(llama):
    engine = load(llama, rows=1)
    members = population(engine.network, 2)
    (long, short) = prompts([30, 4])
    expected = answer(engine, members, [(1, short, 5)])
    next(iter(members.adapters.factors.values()))[0][0] = torch.nan
    for engine.limits.rows in (1, 2, 3):
        broken, *whole = answer(engine, members, [(0, long, 5), (1, short, 5), (1, short, 5), (1, short, 5)])
        assert broken.failed
        assert [completion.tokens for completion in whole] == [expected[0].tokens] * 3


def test_any_stop_token_ends_a_reply_and_the_context_cuts_one(llama):
    engine = load(llama)
    engine.stops = frozenset()
    (prompt,) = prompts([250])
    (cut,) = answer(engine, Members({}), [(0, prompt, 100)])
    assert (len(cut.tokens), cut.truncated, cut.content) == (6, True, cut.tokens)
    engine.stops = frozenset({tiny.VOCABULARY, cut.tokens[0]})
    (stopped,) = answer(engine, Members({}), [(0, prompt, 1)])
    assert (stopped.tokens, stopped.truncated, stopped.content) == (cut.tokens[:1], False, [])


def test_sampling_follows_the_softmax_whatever_the_model_ships(tmp_path):
    folder = tiny.save(tmp_path, generation={"do_sample": True, "top_k": 1, "repetition_penalty": 9.0})
    engine, (prompt,), drawn = load(folder, rows=4000), prompts([5]), Counter()
    engine.generate(
        Members({}),
        [Request(0, prompt, 1, lambda done: drawn.update(done.tokens), 0.7, str(i)) for i in range(4000)],
    )
    expected = (tiny.reference(folder)(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(-1)
    assert [drawn[token] / 4000 for token in range(tiny.VOCABULARY)] == pytest.approx(
        expected.tolist(), abs=0.025
    )


def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch(llama):
    engine = load(llama)
    rows = [(0, prompt, 9) for prompt in prompts([4, 9, 6])]
    together = answer(engine, Members({}), rows, temperature=1.0, seed="a")
    assert answer(engine, Members({}), rows[1:2], temperature=1.0, seed="a")[0].tokens == together[1].tokens
    assert answer(engine, Members({}), rows[1:2], temperature=1.0, seed="b")[0].tokens != together[1].tokens


@pytest.mark.parametrize("rows", [1, 8])
def test_log_probs_are_those_of_transformers(llama, rows):
    engine, base = load(llama, rows), tiny.reference(llama)
    turns = list(zip(prompts([1, 200, 9, 9]), prompts([1, 30, 4, 7], seed=1), strict=True))
    for (prompt, reply), found in zip(turns, engine.log_probs(Members({}), turns), strict=True):
        log_probs = base(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert found == pytest.approx(log_probs[range(len(reply)), reply].tolist(), abs=1e-4)
