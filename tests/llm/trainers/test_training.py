import gc
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import covey
import tiny
from covey import RunError, UsageError
from covey.llm.engine.packed_engine import PackedEngine
from covey.llm.engine.protocol import Members
from covey.llm.model import hardware
from covey.llm.rollout.runner import Sampling
from runs import COVEY, ROOT, index, rows, saved, slow, timeless, train, wait_for

every_method = pytest.mark.parametrize("method", ["lora-es", "lowrank-es", "full-es"])


def hashes(run):
    folder = run / "checkpoints" / f"step-{index(run)['row']['step']:06d}"
    return json.loads((folder / "checkpoint.json").read_text())["sha256"]


def transcripts(run, step):
    return [
        json.loads(line) for line in (run / f"transcripts/step-{step:06d}.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize("method", ["lora-es", "lowrank-es", slow("full-es")])
def test_it_learns_on_held_out_problems(llama, method):
    changes = {"method.population": 16, "method.prompts": 8, "eval.episodes": 32, "eval.every": 0}
    first, *_, last = rows(train(tiny.recipe(llama, method=method, steps=25), "run", changes))
    assert last["eval/reward"] > first["eval/reward"] + 0.15
    assert last["eval/kl"] > first["eval/kl"] == 0


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("quantized-es", {"method.population": 8, "method.prompts": 16, "budget.steps": 16}),
        slow("lora-es", {"method.population": 16, "method.prompts": 8, "model.quantize": "int8"}),
        ("dapo", {"method.group": 16}),
        ("dapo", {"method.group": 16, "method.lora": False, "method.lr": 0.01, "method.preset": "grpo"}),
        ("joint", {"method.learner.group": 16}),
    ],
)
def test_gradients_and_codes_learn_too(llama, method, changes):
    changes = changes | {"eval.episodes": 32, "eval.every": 0}
    first, *_, last = rows(train(tiny.recipe(llama, method=method, steps=25), "run", changes))
    assert last["eval/reward"] > first["eval/reward"] + 0.15
    assert last["eval/kl"] > first["eval/kl"] == 0


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        slow("quantized-es", {"method.lr": 0.5, "method.sigma_schedule": {"shape": "linear", "steps": 4}}),
        ("dapo", {"method.minibatches": 2, "method.temperature": 0.8, "model.quantize": "int8"}),
        slow("dapo", {"method.lora": False, "method.lr": 0.01, "method.kl": 0.1, "model.dtype": "bfloat16"}),
        ("joint", {}),
    ],
)
@pytest.mark.parametrize("device", tiny.DEVICES)
def test_optimisers_and_residuals_resume_too(llama, method, changes, device):
    tables = tiny.recipe(llama, method=method, steps=5, turns=2) | {"compute": {"device": device}}
    whole, parts = train(tables, "whole", changes), train(tables, "parts", changes | {"budget.steps": 2})
    covey.resume(parts, {"budget.steps": 5}, progress=False)
    assert timeless(parts) == timeless(whole) and rows(whole)[-1]["eval/kl"] > 0
    assert hashes(parts) == hashes(whole) == hashes(train(tables, "quiet", changes | {"eval.every": 0}))


@pytest.mark.parametrize("method", ["lora-es", "lowrank-es", slow("full-es")])
@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_resumed_run_is_the_same_run_whatever_was_evaluated(llama, method, device):
    tables = tiny.recipe(llama, method=method, turns=2) | {"compute": {"device": device}}
    changes = {
        "method.temperature": 0.5,
        "method.lr_schedule": {"shape": "cosine", "final": 0, "steps": 4},
        "method.sigma_schedule": {"shape": "linear", "steps": 4},
        "model.dtype": "bfloat16",
    }
    whole = train(tables, "whole", changes)
    parts = covey.resume(
        train(tables, "parts", changes | {"budget.steps": 2}), {"budget.steps": 4}, progress=False
    )
    assert timeless(parts) == timeless(whole)
    assert hashes(parts) == hashes(whole) == hashes(train(tables, "quiet", changes | {"eval.every": 0}))
    assert rows(whole)[3]["train/lr"] == pytest.approx(rows(whole)[1]["train/lr"] / 2)


@pytest.mark.parametrize("method", ["lora-es", slow("lowrank-es"), "full-es"])
def test_chunks_of_any_size_give_the_same_rewards(llama, method):
    def rewards(chunk):
        changes = {"compute.chunk": chunk, "method.temperature": 0.3}
        _, trainer = tiny.opened(tiny.recipe(llama, method=method, turns=2), changes)
        return [episode.reward for episode in trainer.score(range(6)).episodes]

    assert rewards(1) == rewards(3) == rewards(100)
    assert len(set(rewards(1))) > 1


def test_the_batch_is_cut_to_the_memory_and_again_when_it_runs_out(llama, monkeypatch, caplog):
    expected = [episode.reward for episode in tiny.opened(tiny.recipe(llama))[1].score(range(6)).episodes]
    monkeypatch.setattr(hardware, "spare", lambda *_: 260_000)
    task, trainer = tiny.opened(tiny.recipe(llama))
    sizes = []
    task.engine.network.module.lm_head.register_forward_hook(lambda _, x, __: sizes.append(x[0].shape[1]))
    assert [episode.reward for episode in trainer.score(range(6)).episodes] == expected
    assert 1 < max(sizes) < 6

    def cramped(engine, *arguments, generate=PackedEngine.generate):
        if engine.limits.rows > 1:
            if engine.limits.rows > 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            torch.empty(2**60)  # the CPU's allocator has other words for it
        generate(engine, *arguments)

    monkeypatch.setattr(PackedEngine, "generate", cramped)
    assert [episode.reward for episode in trainer.score(range(6)).episodes] == expected
    assert "cut to 1 rows" in caplog.text


def test_evaluations_record_their_figures_and_transcripts(llama):
    changes = {"eval.every": 3, "task.system": "be brief"}
    run = train(tiny.recipe(llama, steps=7, turns=2), "run", changes)
    history = rows(run)
    assert [row["step"] for row in history if "eval/reward" in row] == [0, 3, 6, 7]
    assert len(os.listdir(run / "transcripts")) == 4
    assert all(0 < row["train/inference"] < 1 for row in history[1:])
    assert history[1]["samples"] == pytest.approx(12 * history[1]["train/length"])

    last, talks = history[-1], transcripts(run, 7)
    assert [m["role"] for m in talks[0]["messages"]] == ["system", "user", "assistant", "user", "assistant"]
    assert last["eval/reward"] == pytest.approx(np.mean([talk["reward"] for talk in talks]))
    assert last["eval/reward"] == pytest.approx(last["eval/parts/vowels"] + last["eval/parts/bonus"])
    assert last["eval/length"] == pytest.approx(last["eval/turn-1/length"] + last["eval/turn-2/length"])
    assert last["eval/truncated"] == np.mean([turn["truncated"] for talk in talks for turn in talk["turns"]])
    assert (last["eval/turn-2/turn"], last["eval/turn"], last["eval/format"], last["eval/exact"]) == (
        1,
        0.5,
        1,
        0,
    )
    assert [t["messages"][1] for t in talks] == [t["messages"][1] for t in transcripts(run, 0)]
    assert covey.evaluate(run).reward == last["eval/reward"]
    assert covey.evaluate(run, {"eval.temperature": 5}).transcripts != talks


def test_a_reply_that_ends_on_the_models_second_stop_token_is_not_truncated(tmp_path):
    def turn(stops):
        model = tiny.save(tmp_path / str(len(stops)), generation={"eos_token_id": stops})
        task, _ = tiny.opened(tiny.recipe(model), {"task.max_tokens": 1})
        (episode,) = task.play(Members({}), 1, task.training(0, 1), Sampling(), "")
        return episode.turns[0].reply

    cut = turn([tiny.EOS])
    stopped = turn([tiny.EOS, *cut.token_ids])
    assert (cut.truncated, stopped.truncated, stopped.token_ids) == (True, False, cut.token_ids)


@every_method
def test_kl_is_the_estimate_from_transformers_logits(llama, method):
    run = train(tiny.recipe(llama, method=method), "run")
    covey.export(run, Path("out"), merge=True)
    base, trained, gaps = tiny.reference(llama), tiny.reference("out"), []
    for talk in transcripts(run, 4):
        prompt = tiny.tokenizer().apply_chat_template(talk["messages"][:1], add_generation_prompt=True)[
            "input_ids"
        ]
        reply = tiny.greedy(trained, prompt, 6)
        theirs, ours = (
            m(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            for m in (base, trained)
        )
        gaps += (theirs - ours)[range(len(reply)), reply].tolist()
    assert rows(run)[-1]["eval/kl"] == pytest.approx(np.mean(np.exp(gaps) - gaps - 1), rel=1e-3)


@pytest.mark.parametrize(
    ("game", "sigma", "note"),
    [
        ("Vowels", 1e-9, "sigma is too small: try ten times as much"),
        ("Vowels", 1, "sigma is too large and has broken the model: try a tenth"),
        ("PromptAlone", 0.05, "reward ignores"),
    ],
)
def test_a_run_that_cannot_learn_says_why(llama, caplog, game, sigma, note):
    run = train(tiny.recipe(llama, game, steps=2), "run", {"method.sigma": sigma})
    assert [note in text for text in caplog.messages if "truncated" not in text] == [True]
    if sigma != 1:
        assert rows(run)[1]["train/flat"] == 1
        assert not any(up.any() for _, up in covey.load(run).adapter.factors.values())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", r"(?s)games.py\", line \d+, in play.*in go_wrong.*ValueError: .*judge is out"),
        ("hang", r"(?s)in go_wrong.*task.timeout = 0.5"),
        ("wait", r"(?s)in urlopen.*task.timeout = 0.5"),
        ("exit", "SystemExit: 3"),
        ("text", "must return a number"),
    ],
)
def test_a_reward_that_goes_wrong_stops_the_run_with_the_row_and_the_traceback(llama, fault, cause):
    run = train(tiny.recipe(llama, "Faulty", steps=2, fault=fault, armed=True), "run", {"task.timeout": 0.5})
    Path("armed").touch()
    with pytest.raises(RunError, match=cause) as caught:
        covey.resume(run, {"budget.steps": 4}, progress=False)
    assert 'the problem {"text": ' in str(caught.value)
    assert "Step 2 is saved" in str(caught.value)


@pytest.mark.parametrize("fault", ["nan", "none", "inf", "raise"])
def test_a_failed_reward_is_counted_and_never_zero(llama, fault):
    changes = {"task.on_error": "rank-last", "method.population": 12}
    run = train(tiny.recipe(llama, "Faulty", steps=2, fault=fault, on="abc"), "run", changes)
    assert any(row["train/failed"] for row in rows(run)[1:])
    assert all(row["train/max"] < 0 for row in rows(run)[1:])
    assert all(up.isfinite().all() and up.any() for _, up in covey.load(run).adapter.factors.values())
    with pytest.raises(RunError, match="every member"):
        train(tiny.recipe(llama, "Faulty", fault=fault), "all", changes)


def test_none_for_whole_rows_is_waited_out_for_a_while(llama, caplog):
    Path("rows.csv").write_text("prompt,mine\n" + "".join(f"{i},{i % 2}\n" for i in range(40)))
    Path("r.py").write_text(
        "import os\n"
        "def f(completions, mine):\n"
        "    applies = mine[0] == '1' and not os.path.exists('never')\n"
        "    return [len(text) if applies else None for text in completions]\n"
    )
    task = {"name": "dataset", "train": "rows.csv", "reward": "r.py:f", "max_tokens": 2}
    run = train(
        tiny.recipe(llama, steps=8) | {"task": task}, "run", {"eval.episodes": 40, "checkpoint.minutes": 0}
    )
    assert {row["train/reward"] is None for row in rows(run)[1:]} == {True, False}
    Path("never").touch()
    with pytest.raises(RunError, match="At step 13 every member"):
        covey.resume(run, {"budget.steps": 20}, progress=False)
    assert "Since this run last trained" not in caplog.text


def test_a_part_that_is_none_for_some_members_fails_them_and_for_all_is_left_out(llama):
    _, trainer = tiny.opened(tiny.recipe(llama))
    result = trainer.score(range(6))
    episodes = result.episodes
    for episode in [*episodes[::2], episodes[1]]:
        episode.omitted = frozenset({"penalty"})
    assert trainer.reduce(result).metrics["train/failed"] == 1


def test_a_row_that_scores_no_one_is_left_out(llama):
    _, trainer = tiny.opened(tiny.recipe(llama))
    result = trainer.score(range(6))
    episodes = result.episodes
    for episode in episodes[::2]:
        episode.reward = float("nan")
    row = trainer.reduce(result).metrics
    assert (row["train/failed"], row["train/max"]) == (6, max(episode.reward for episode in episodes[1::2]))


@pytest.mark.parametrize(
    ("game", "cause"), [("Endless", "1,000 turns"), ("NoGenerator", "must be a generator")]
)
def test_a_task_that_breaks_the_protocol_is_told_how(llama, game, cause):
    with pytest.raises(RunError, match=cause):
        train(tiny.recipe(llama, game), "run", {"eval.episodes": 1})


@pytest.mark.slow
def test_a_signal_breaks_into_a_hung_reward_and_the_run_goes_on(llama):
    tables = tiny.recipe(llama, "Faulty", steps=2, fault="hang", armed=True)
    run = train(tables, "run")
    Path("armed").touch()
    file = saved(tables | {"budget": {"steps": 4}}, Path("recipe.toml"))
    process = subprocess.Popen(
        [*COVEY, "train", file, "--out", run], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    wait_for(Path("hanging").exists)
    process.send_signal(signal.SIGTERM)
    out, err = process.communicate(timeout=30)
    assert (process.returncode, out) == (143, "")
    assert "hello from the task" in err
    assert "Step 2 is saved" in err
    Path("armed").unlink()
    assert hashes(train(file, run)) == hashes(train(file, "whole"))


def test_nothing_piles_up_over_200_steps(llama, monkeypatch):
    task, trainer = tiny.opened(tiny.recipe(llama), {"method.population": 2, "task.max_tokens": 1})

    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())

    def objects_and_bytes_after(steps):
        for _ in range(steps):
            trainer.step()
        gc.collect()
        objects = gc.get_objects()
        return len(objects), sum(x.nbytes for x in objects if type(x) is torch.Tensor)

    early, late = objects_and_bytes_after(20), objects_and_bytes_after(180)
    assert late[0] - early[0] < 100 and late[1] <= early[1]
    assert not any(module._forward_hooks for module in task.engine.network.module.modules())
    assert not os.listdir()


@pytest.mark.parametrize(
    ("first", "second"), [("lora-es", "lora-es"), ("lora-es", "full-es"), ("lowrank-es", "lora-es")]
)
def test_a_run_starts_where_another_ended(llama, first, second):
    source = train(tiny.recipe(llama, method=first), "source")
    tables = tiny.recipe(llama, method=second, steps=2) | {"model": {"init": str(source)}}
    run = train(tables, "run")
    assert transcripts(run, 0) == transcripts(source, 4)
    assert rows(run)[0]["eval/kl"] == pytest.approx(rows(source)[-1]["eval/kl"], rel=1e-3)
    assert covey.evaluate(run).reward == rows(run)[-1]["eval/reward"]


def test_a_policy_is_no_language_model(llama, run):
    with pytest.raises(UsageError, match="model is for control tasks"):
        train(tiny.recipe(llama) | {"model": {"init": str(run)}}, "out")


def test_resume_notices_a_cpu_of_the_same_name_with_other_kernels(llama, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    run = train(tiny.recipe(llama, steps=1), "run", {"compute.device": "cpu"})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    covey.resume(run, {"budget.steps": 2}, progress=False)
    assert "instruction set was AVX2 and is now DEFAULT" in caplog.text


@pytest.mark.parametrize(
    "task",
    [
        {"name": "concision"},
        {"name": "reverse-text"},
        {"name": "alphabet-sort"},
        {"name": "Wordle"},
        {"name": "countdown"},
        {"name": f"{ROOT}/examples/guess.py:Guess"},
        {
            "name": "dataset",
            "train": ROOT / "examples/sums.csv",
            "reward": ["exact", f"{ROOT}/examples/reward.py:brief"],
        },
    ],
    ids=lambda task: task["name"][-12:],
)
def test_every_task_runs_and_resumes(tmp_path, task):
    model = tiny.save(tmp_path / "model", max_position_embeddings=2048)
    run = train(tiny.recipe(model, steps=1) | {"task": task | {"max_tokens": 3}}, "run")
    last = rows(covey.resume(run, {"budget.steps": 2}, progress=False))[-1]
    assert (last["step"], last["eval/failed"], last["eval/exact"]) == (2, 0, pytest.approx(0, abs=0.5))
    assert last["eval/reward"] == pytest.approx(
        sum(x for key, x in last.items() if key.startswith("eval/parts/"))
    )
