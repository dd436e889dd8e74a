"""The engine for a GPU, run on the CPU: its replies, its cache, and what a GPU needs of its decode step."""

from functools import partial
from unittest.mock import Mock, patch

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given, settings
from torch._dynamo.testing import CompileCounter

import fake_cuda
import model_types
import tiny
from covey import RunError
from covey.llm.engine import step_runner
from covey.llm.engine.paged_cache import PagedCache
from covey.llm.engine.paged_engine import PagedEngine
from covey.llm.engine.protocol import Limits, Request
from covey.llm.engine.step_runner import Mode
from covey.llm.model import paged_attention
from members import answer, load, merged, noisy, population, prompts
from runs import quick_for


def paged(packed, pages=1000, rows=64):
    """An engine on the same model, with pages of four positions."""
    engine = PagedEngine(packed.network, packed.stops, Limits(rows, 0))
    engine.page, engine.limits.memory = (
        4,
        int((pages + 0.5) * 4 * packed.network.structure.position_bytes / 0.7),
    )
    return engine


@pytest.mark.parametrize(
    "model_type",
    quick_for(
        "qwen3",
        "olmo3",
        "deepseek_v3",
        among=["qwen3", "olmo3", "deepseek_v3", "gpt2", "gemma4_text", "qwen2_moe"],
    ),
)
def test_each_member_replies_as_transformers_does_on_its_merged_weights(model_type, tmp_path):
    engine, base = paged(load(model_types.save(tmp_path, model_type))), tiny.reference(tmp_path)
    members = population(engine.network, 2)
    rows = [(member, prompt, 11) for member in range(2) for prompt in prompts([1, 6, 19])]
    expected = [tiny.greedy(merged(base, members, member), prompt, limit) for member, prompt, limit in rows]
    assert [completion.tokens for completion in answer(engine, members, rows)] == expected


def play(engine, members, rows):
    """Two turns' completions for each (member, prompt length, max_tokens, temperature, top_p, opening)."""
    done = {}

    def turn(number, prompt, member, limit, temperature, top_p, opening):
        def keep(completion):
            done[number] = completion
            later = [*prompt, *completion.tokens[:5], 9, 9]
            return None if number % 2 else turn(number + 1, later, member, limit, temperature, top_p, ())

        return Request(member, prompt, limit, keep, temperature, str(number), opening=opening, top_p=top_p)

    requests = [
        turn(2 * n, prompts([length])[0], member, *rest) for n, (member, length, *rest) in enumerate(rows)
    ]
    engine.generate(members, requests)
    return [done[number] for number in sorted(done)]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        for name in "tokens", "rivals", "overruled", "truncated":
            assert getattr(one, name) == getattr(other, name)
        assert one.log_probs + one.sampled_log_probs == pytest.approx(
            other.log_probs + other.sampled_log_probs, abs=1e-3
        )
        torch.testing.assert_close(one.features, other.features, atol=0.03, rtol=0.03)


@pytest.fixture(scope="module")
def engines(llama):
    return (packed := load(llama)), paged(packed)


ROW = st.tuples(
    st.integers(0, 2),
    st.integers(1, 20),
    st.integers(1, 18),
    st.sampled_from([0.0, 1.0]),
    st.sampled_from([1.0, 0.8]),
    st.sampled_from([(), (7, 8)]),
)


@settings(max_examples=12)
@given(
    rows=st.lists(ROW, min_size=1, max_size=6),
    memory=st.sampled_from([0.015, 0.03, 1]),
    has_noise=st.booleans(),
)
def test_any_cache_gives_the_packed_engines_completions(engines, rows, memory, has_noise):
    packed, engine = engines
    members = (noisy if has_noise else population)(packed.network, 3)
    with patch.object(engine, "limits", Limits(64, int(memory * engine.limits.memory))):
        assert_same(play(engine, members, rows), play(packed, members, rows))


def test_rows_are_admitted_by_what_they_use_and_wait_when_the_cache_fills(llama, monkeypatch):
    packed, sizes, prefill = load(llama, stops=()), [], PagedCache.prefill
    monkeypatch.setattr(
        PagedCache, "prefill", lambda self, rows, *x: (sizes.append(len(rows)), prefill(self, rows, *x))
    )
    members, rows = population(packed.network, 4), [(member, 3, 40, 1.0, 1.0, ()) for member in range(4)]
    assert_same(play(paged(packed, pages=24), members, rows), play(packed, members, rows))
    assert sizes[0] == 4 and sizes[3] < 4  # at their longest, only two would fit
    with pytest.raises(RunError, match=r"of 24 tokens.*task\.max_tokens"):
        play(paged(packed, pages=6), members, rows)


def test_a_member_that_gives_nan_fails_alone(engines):
    packed, engine = engines
    members, rows = (
        population(packed.network, 2),
        [(member, x, 9) for member in range(2) for x in prompts([5, 9])],
    )
    next(iter(members.adapters.factors.values()))[1][0] = torch.nan
    with patch.object(engine, "limits", Limits(2, engine.limits.memory)):
        found = answer(engine, members, rows)
    assert [one.failed for one in found] == [True, True, False, False]
    assert_same(found[2:], answer(packed, members, rows[2:]))


def test_there_is_one_blocking_copy_for_eight_tokens(llama):
    with fake_cuda.gpu() as gpu:
        engine, counts = load(llama, stops=(), device="cuda"), []
        members = noisy(engine.network, 2)
        for tokens in 8, 40:
            before = gpu.reads
            answer(engine, members, [(member, [0, 7, 8], tokens) for member in range(2)], temperature=1.0)
            counts.append(gpu.reads - before)
    assert counts[1] - counts[0] == (40 - 8) / 8


def test_the_step_compiles_as_one_graph_for_every_bucket(tmp_path, monkeypatch):
    packed, counter, compile = (
        load(tiny.save(tmp_path, "qwen3", num_hidden_layers=3), stops=()),
        CompileCounter(),
        torch.compile,
    )
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, backend=counter, **options)
    )
    engine, rows = paged(packed), [(n % 3, 3 + n, 2 + n, 1.0, 0.9, ()) for n in range(14)]
    engine.runner.modes = [Mode(compiled=True), Mode()]
    for _ in range(2):  # each step of ES has new members
        members = noisy(packed.network, 3)
        assert_same(play(engine, members, rows), play(packed, members, rows))
    assert (counter.frame_count, len(engine.runner.modes)) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("members", [noisy, population])
def test_the_step_gives_the_same_when_it_is_really_compiled(llama, members, caplog, monkeypatch):
    monkeypatch.setattr("covey.llm.model.cpu_matmul.install", lambda _: None)  # only a CPU has those products
    packed, rows = load(llama), [(n % 3, 3 + n, 2 + n, n % 2, 0.9, (7,)) for n in range(14)]
    engine, members = paged(packed), members(packed.network, 3)
    engine.runner.modes = [Mode(compiled=True), Mode()]
    assert_same(play(engine, members, rows), play(packed, members, rows))
    assert len(engine.runner.modes) == 2, caplog.text


def flash_attention(
    query, keys, values, starts, _, longest, reach, *, window_size, seqused_k, block_table, scale, **__
):
    """What PyTorch documents of `varlen_attn` with a block table, a row at a time."""
    attended = []
    for one, pages, length in zip(query, block_table, seqused_k.tolist(), strict=True):
        first = 0 if window_size[0] < 0 else max(length - 1 - window_size[0], 0)
        key, value = (x[pages].flatten(0, 1)[first:length].transpose(0, 1) for x in (keys, values))
        attend = torch.nn.functional.scaled_dot_product_attention
        attended.append(attend(one[:, None], key, value, scale=scale, enable_gqa=True)[:, 0])
    return torch.stack(attended)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda x: x, None), (lambda x: x.flip(1), "results differ"), (lambda x: x.missing, "AttributeError")],
)
def test_flash_attention_and_capture_are_used_only_if_they_give_the_plain_steps_results(
    tmp_path, monkeypatch, caplog, fault, cause
):
    monkeypatch.setattr(paged_attention, "varlen_attn", lambda *x, **y: fault(flash_attention(*x, **y)))
    monkeypatch.setattr(
        step_runner, "capture", lambda step, *_: (step(), step)[1]
    )  # as the real one, it runs once
    packed = load(tiny.save(tmp_path, "mistral"))
    engine, members, rows = (
        paged(packed),
        population(packed.network, 3),
        [(n, 9, 12, 0.0, 1.0, ()) for n in range(3)],
    )
    engine.runner.modes = [Mode(flash=True, captured=True), Mode(captured=True), Mode()]
    assert_same(play(engine, members, rows), play(packed, members, rows))
    assert engine.runner.modes[0] == Mode(flash=not cause, captured=True) and (cause or "") in caplog.text


def test_a_step_that_fails_after_its_check_gives_way_to_a_slower_one(llama, monkeypatch, caplog):
    """A new shape can compile again long after the check, and PyTorch allows only so many compilations."""

    def compile(step, **_):
        def compiled(rows, *more):
            if len(rows.tokens) > 8:
                raise RuntimeError("too many compilations")
            step(rows, *more)

        return compiled

    monkeypatch.setattr(torch, "compile", compile)
    engine, members = paged(packed := load(llama)), population(packed.network, 3)
    engine.runner.modes = [Mode(compiled=True), Mode()]
    for count in 2, 10:
        rows = [(n % 3, 3 + n, 3, 0.0, 1.0, ()) for n in range(count)]
        assert_same(play(engine, members, rows), play(packed, members, rows))
    assert engine.runner.modes == [Mode()] and "too many compilations" in caplog.text


@pytest.mark.slow
def test_a_process_may_compile_more_kinds_of_step_than_pytorch_allows_by_default(llama, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 1)
    engine = paged(load(llama))
    engine.runner.modes = [Mode(compiled=True), Mode()]
    for temperature in 0.0, 1.0:
        answer(engine, population(engine.network, 2), [(0, [5, 6], 2)], temperature=temperature)
    assert engine.runner.modes[0].compiled


def test_graphs_that_share_a_pool_are_captured_on_one_stream():
    """CUDA's allocator reuses a block only on the stream that it was taken for."""
    with patch.object(torch, "cuda") as cuda:
        cuda.Stream.side_effect, pool = lambda *_: Mock(), []
        for _ in range(2):
            step_runner.capture(Mock(), torch.device("cuda", 7), pool)
    first, second = cuda.graph.call_args_list
    assert first.kwargs["stream"] is second.kwargs["stream"] and second.args[1] is pool[0].pool()


def test_the_cache_is_halved_after_the_device_runs_out_of_memory(llama, monkeypatch):
    """Fewer rows alone would not shrink it, since a few rows of the whole context could fill it."""
    engine, zeros = paged(packed := load(llama), pages=100), PagedCache._zeros

    def within_60_pages(cache, pages, *shape):
        if pages > 60:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return zeros(cache, pages, *shape)

    monkeypatch.setattr(PagedCache, "_zeros", within_60_pages)
    members, rows = population(packed.network, 2), [(n, 5, 3, 0.0, 1.0, ()) for n in range(2)]
    with pytest.raises(torch.OutOfMemoryError):
        play(engine, members, rows)
    assert_same(play(engine, members, rows), play(packed, members, rows))
