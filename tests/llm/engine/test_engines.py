"""What both engines must do. vLLM's half runs only where vLLM is installed."""

import os
import pickle
import signal
from collections import Counter
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

import covey
import tiny
from covey import RunError, UsageError
from covey.llm.engine.protocol import Members, Request
from covey.llm.engine.vllm_client import VllmEngine
from covey.llm.rollout import vllm_setup
from covey.llm.search.spaces import LoraSpace
from members import answer, merged, population, prompts
from runs import index, rows, train


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It ships settings for sampling, which an engine must ignore. vLLM has no kernel for smaller heads."""
    shipped = {"do_sample": True, "top_k": 1, "repetition_penalty": 9.0}
    return tiny.save(tmp_path_factory.mktemp("model"), generation=shipped, head_dim=64)


@pytest.fixture(scope="module", params=tiny.ENGINES)
def task(request, model):
    changes = {"compute.engine": request.param, "method.population": 8, "method.prompts": 8}
    with closing(tiny.opened(tiny.recipe(model), changes)[0]) as task:
        yield task


@pytest.fixture
def engine(task, monkeypatch):
    for name in ("stops", "limits"):  # a test may change them
        monkeypatch.setattr(task.engine, name, getattr(task.engine, name))
    return task.engine


@pytest.fixture(scope="module")
def base(model):
    reference = tiny.reference(model)
    reference.generation_config.update(do_sample=False, top_k=None, repetition_penalty=None)
    return reference


def chances(model, prompt, reply, temperature=1.0):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / temperature
    return pytest.approx(logits.log_softmax(-1)[range(len(reply)), reply].tolist(), abs=1e-3)


@pytest.mark.parametrize("layers", [None, [1]])
def test_each_member_of_a_batch_replies_as_its_merged_weights_do(engine, base, layers):
    members = population(engine.network, 8, layers)
    asked = [(member, prompt, 10) for member in range(8) for prompt in prompts([1, 19])]
    completions = answer(engine, members, asked)
    for (member, prompt, limit), completion in zip(asked, completions, strict=True):
        own = merged(base, members, member)
        assert completion.tokens == tiny.greedy(own, prompt, limit)
        assert completion.log_probs == chances(own, prompt, completion.tokens)
    assert len({str(completion.log_probs) for completion in completions}) == len(asked)


def test_a_long_prompt_is_never_answered_from_an_earlier_members_cache(engine, base):
    (prompt,), two = prompts([200]), population(engine.network, 2)
    for member in (0, 1, None, 0):
        members, own = Members({}), base
        if member is not None:
            factors = {key: [x[member, None] for x in pair] for key, pair in two.adapters.factors.items()}
            members, own = Members({}, type(two.adapters)(factors, 0.7)), merged(base, two, member)
        (completion,) = answer(engine, members, [(0, prompt, 4)])
        assert completion.log_probs == chances(own, prompt, completion.tokens)


def test_two_members_that_pass_through_one_slot_each_match_a_fresh_run(engine, base):
    engine.limits = replace(engine.limits, rows=1)
    (prompt,), two, order = prompts([200]), population(engine.network, 2), (0, 1, 0)
    completions = answer(engine, two, [(member, prompt, 4) for member in order])
    for member, completion in zip(order, completions, strict=True):
        assert completion.log_probs == chances(merged(base, two, member), prompt, completion.tokens)
    assert completions[0].log_probs != pytest.approx(completions[1].log_probs, abs=0.01)


@pytest.mark.parametrize("slots", [1, 3, 100])
@pytest.mark.parametrize("rewrites", [False, True])
def test_later_turns_match_a_fresh_run(engine, base, slots, rewrites):
    engine.limits = replace(engine.limits, memory=slots * engine.network.row_bytes(64))
    members, turns = population(engine.network, 4, layers=2), []

    def ask(member, prompt, left):
        def then(completion):
            turns.append((member, prompt, completion.tokens))
            history = prompt[:4] + prompt[6:] if rewrites else prompt + completion.tokens
            return ask(member, history + prompts([25], left)[0], left - 1) if left else None

        return Request(member, prompt, 3 + member, then)

    engine.generate(members, [ask(member, prompts([9])[0], 2) for member in range(4)])
    assert len(turns) == 12
    for member, prompt, reply in turns:
        assert reply == tiny.greedy(merged(base, members, member), prompt, 3 + member)


def test_a_member_that_gives_nan_fails_alone(engine):
    members, (long, short) = population(engine.network, 2), prompts([30, 4])
    (expected,) = answer(engine, members, [(1, short, 5)])
    next(iter(members.adapters.factors.values()))[0][0] = torch.nan
    for count in (1, 2, 3):
        engine.limits = replace(engine.limits, rows=count)
        broken, *whole = answer(engine, members, [(0, long, 5), *[(1, short, 5)] * 3])
        assert broken.failed
        assert [completion.tokens for completion in whole] == [expected.tokens] * 3


def test_any_stop_token_ends_a_reply_and_the_context_cuts_one(engine):
    engine.stops = frozenset()
    (prompt,) = prompts([engine.network.context - 6])
    (cut,) = answer(engine, Members({}), [(0, prompt, 100)])
    assert (len(cut.tokens), cut.truncated, cut.content) == (6, True, cut.tokens)
    engine.stops = frozenset({tiny.VOCABULARY, cut.tokens[0]})
    (stopped,) = answer(engine, Members({}), [(0, prompt, 1)])
    assert (stopped.tokens, stopped.truncated, stopped.content) == (cut.tokens[:1], False, [])


def test_sampling_follows_the_softmax_whatever_the_model_ships(engine, base):
    (prompt,), done = prompts([5]), []
    engine.generate(Members({}), [Request(0, prompt, 1, done.append, 0.7, str(i)) for i in range(4000)])
    drawn = Counter(completion.tokens[0] for completion in done)
    expected = (base(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(-1).tolist()
    assert [drawn[token] / 4000 for token in range(tiny.VOCABULARY)] == pytest.approx(expected, abs=0.025)
    assert done[0].sampled_log_probs == chances(base, prompt, done[0].tokens, 0.7)


def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch(engine):
    asked = [(0, prompt, 9) for prompt in prompts([4, 9, 6])]
    together = answer(engine, Members({}), asked, temperature=1.0, seed="a")
    assert answer(engine, Members({}), asked[1:2], temperature=1.0, seed="a")[0].tokens == together[1].tokens
    assert answer(engine, Members({}), asked[1:2], temperature=1.0, seed="b")[0].tokens != together[1].tokens


@pytest.mark.parametrize("count", [1, 8])
def test_log_probs_are_those_of_transformers(engine, base, count):
    engine.limits, one = replace(engine.limits, rows=count), population(engine.network, 1)
    turns = list(zip(prompts([1, 200, 9, 9]), prompts([1, 30, 4, 7], seed=1), strict=True))
    for members, own in ((Members({}), base), (one, merged(base, one, 0))):
        assert engine.log_probs(members, turns) == [chances(own, *turn) for turn in turns]


@pytest.fixture
def vllm(engine):
    if not isinstance(engine, VllmEngine):
        pytest.skip("only for vLLM")
    return engine


def test_members_that_are_made_from_their_seeds_are_the_same(task, model):
    network = task.engine.network
    trainer = tiny.opened(tiny.recipe(model))[1]
    space, draws = LoraSpace(trainer._method, network, trainer.model(), 3), [(0, 1.0), (0, -1.0), (5, 1.0)]
    made, seeded = space.members(2, draws, 0.1), space.seeded(2, draws, 0.1)
    source = pickle.loads(pickle.dumps(seeded.source))
    for member in range(3):
        own = source.adapter(member, network.device)
        expected = {name: (down[member], up[member]) for name, (down, up) in made.adapters.factors.items()}
        torch.testing.assert_close(own.factors, expected, rtol=0, atol=0)
        assert own.scale == made.adapters.scale
    assert not source.diverged() and list(space.seeded(2, draws, 1e38).source.diverged()) == [0, 1, 2]
    if isinstance(task.engine, VllmEngine):
        asked = [(member, [0, 7], 6) for member in range(3)]
        ours, theirs = ([x.log_probs for x in answer(task.engine, y, asked)] for y in (made, seeded))
        assert ours == theirs and ours[0] != ours[1]


def test_no_adapter_is_left_behind(vllm):
    def held_after(steps):
        for _ in range(steps):
            answer(vllm, population(vllm.network, 8), [(member, [0, 7], 1) for member in range(8)])
        return psutil.Process(vllm.child.process.pid).memory_info().rss, sorted(vllm.folder.rglob("*"))

    (before, files), (after, later_files) = held_after(20), held_after(200)
    assert later_files == files and after - before < 20 * 2**20


def test_an_adapter_that_vllm_would_skip_is_refused(vllm, monkeypatch):
    name = "decoder.layers.0.mlp.up_proj"
    monkeypatch.setitem(vllm.network.linears, name, vllm.network.linears["model.layers.0.mlp.up_proj"])
    monkeypatch.setattr(vllm.network, "layer_of", lambda _: 0)
    with pytest.raises(UsageError, match=f"ignores an adapter on {name}"):
        vllm_setup.check_adapters(vllm, [name])


@pytest.mark.parametrize("name", tiny.ENGINES[1:])
@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("lora-es", {"method.population": 16, "method.prompts": 8}),
        ("joint", {"method.learner.group": 16, "method.learner.temperature": 0.8}),
        ("dapo", {"method.group": 16}),
    ],
)
def test_it_learns_and_the_other_engine_agrees_on_the_score(model, name, method, changes):
    changes = changes | {"eval.episodes": 32, "eval.every": 0, "compute.engine": name}
    first, *_, last = rows(train(tiny.recipe(model, method=method, steps=25), "run", changes))
    assert last["eval/reward"] > first["eval/reward"] + 0.15
    other = covey.evaluate("run", {"compute.engine": "torch"})
    assert (other.reward, other.metrics["kl"]) == pytest.approx((last["eval/reward"], last["eval/kl"]), 0.02)


@pytest.mark.parametrize("name", tiny.ENGINES[1:])
def test_it_scores_and_goes_on_training_an_adapter_of_the_default_noise(model, name):
    run = train(tiny.recipe(model, steps=2) | {"method": {"name": "lora-es"}}, "run")
    reward = pytest.approx(rows(run)[-1]["eval/reward"], 0.02)
    assert covey.evaluate("run", {"compute.engine": name}).reward == reward
    then = tiny.recipe(model, method="dapo", steps=1) | {"model": {"init": str(run)}}
    assert rows(train(then, "then", {"compute.engine": name}))[0]["eval/reward"] == reward


@pytest.mark.parametrize("name", tiny.ENGINES[1:])
def test_an_engine_that_hangs_is_ended_and_the_run_goes_on_later(model, name, monkeypatch):
    generate, engines = VllmEngine.generate, []

    def freezing(engine, *arguments):
        engines.append(engine)
        if len(engines) == 3:  # the first evaluation, and then steps
            engine.timeout = 1
            os.kill(engine.child.process.pid, signal.SIGSTOP)
        generate(engine, *arguments)

    monkeypatch.setattr(VllmEngine, "generate", freezing)
    with pytest.raises(RunError, match=r"vLLM hung.*compute.timeout"):
        train(tiny.recipe(model), "run", {"compute.engine": name})
    assert not psutil.pid_exists(engines[0].child.process.pid) and not engines[0].folder.exists()
    assert index("run")["row"]["step"] == 1
    assert rows(covey.resume("run", {"compute.engine": "torch"}, progress=False))[-1]["step"] == 4


@pytest.mark.parametrize(
    ("method", "changes", "cause"),
    [
        ("full-es", {}, "needs the PyTorch engine"),
        ("lowrank-es", {}, "needs the PyTorch engine"),
        ("quantized-es", {}, "needs the PyTorch engine"),
        ("dapo", {"method.lora": False}, "needs the PyTorch engine"),
        ("lora-es", {"method.rank": 513}, "serves ranks up to 512"),
        ("joint", {"method.rank": 513}, "serves ranks up to 512"),
    ],
)
def test_what_vllm_cannot_serve_is_refused_before_it_starts(llama, method, changes, cause):
    with pytest.raises(UsageError, match=cause):
        train(tiny.recipe(llama, method=method), "run", changes | {"compute.engine": "vllm"})
    assert not Path("run").exists()


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_without_vllm_the_extra_is_named(llama):
    with pytest.raises(UsageError, match=r"pip install 'covey\[vllm\]'"):
        train(tiny.recipe(llama), "run", {"compute.engine": "vllm"})
