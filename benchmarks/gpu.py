"""The first measurements on a GPU. Each part runs alone, and needs no network.

    python benchmarks/gpu.py [PART ...] [--device cuda] [--small] [--profile DIR]

language    16 members of a random model of Qwen3-0.6B's shape, against the same engine with no adapters and
            against transformers' batched `generate`
population  The compiled generation of OpenES on CartPole, by the size of its population
mjx         OpenES on Hopper in MJX
warp        The same on MuJoCo Warp
graph       Counts the decode step's graphs and blocking copies. It needs no GPU.

--small shrinks every part, to try this script on a CPU. --profile writes traces for Perfetto.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

QWEN = {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
SMALL = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
MEMBERS = 16


def random_qwen(options, device):
    """Return transformers' model on the CPU, and Covey's copy of it on the device."""
    import torch
    import transformers

    from covey.llm.model import hardware, hub

    dtype, config = hardware.find_dtype("auto", device), QWEN | (SMALL if options.small else {})
    with hub.quiet(), tempfile.TemporaryDirectory() as folder:
        plain = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config)).to(getattr(torch, dtype))
        plain.eval().save_pretrained(folder)
        return plain, hub.load_network(folder, None, dtype, None, device)


def language(options):
    import torch
    from language_speed import generate
    from padded_speed import populations

    from covey.llm.engine.choice import open_engine
    from covey.llm.engine.paged_engine import PagedEngine
    from covey.llm.engine.protocol import Limits, Members, Request
    from covey.llm.model import hardware

    device, (problems, length, tokens) = (
        torch.device(options.device),
        (2, 20, 16) if options.small else (16, 200, 256),
    )
    plain, network = random_qwen(options, device)
    engine = open_engine(network, (), limits := Limits(4096, hardware.spare(device, 2 * network.bytes())))
    engine = engine if isinstance(engine, PagedEngine) else PagedEngine(network, (), limits)
    prompts = [random.Random(n).choices(range(1000), k=length) for n in range(problems)]
    requests = [Request(member, x, tokens, lambda _: None) for member in range(MEMBERS) for x in prompts]
    rates = {}
    for name, members in ({"no adapters": Members({})} | populations(network)).items():
        seconds = []
        for _ in range(2):  # the first compiles
            started = time.perf_counter()
            engine.generate(members, requests)
            seconds.append(time.perf_counter() - started)
        rates[name] = len(requests) * tokens / seconds[1]
        print(f"{name}: {rates[name]:,.0f} tokens/s; the first call took {seconds[0]:.0f} s", flush=True)
    print(f"The step is {engine.runner.modes[0]}.")
    with torch.device(device):
        generate(plain.to(device), prompts * MEMBERS, [2] * len(requests))
        theirs = len(requests) * tokens / generate(plain, prompts * MEMBERS, [tokens] * len(requests))[1]
    print(f"generate: {theirs:,.0f} tokens/s")
    for name, rate in list(rates.items())[1:]:
        share = rate / rates["no adapters"]
        print(
            f"{name}: {share:.0%} of no adapters (target 90%), {rate / theirs:.2f} times generate (target 3)"
        )
    if options.profile:
        with torch.profiler.profile() as profile:
            engine.generate(members, [Request(x.member, x.prompt, 16, x.on_complete) for x in requests])
        profile.export_chrome_trace(str(options.profile / "language.json"))
        print(profile.key_averages().table(sort_by=f"self_{device.type}_time_total", row_limit=12))


def graph(options):
    import torch
    from padded_speed import populations
    from torch._dynamo.testing import CompileCounter

    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    import fake_cuda
    from covey.llm.engine.choice import open_engine
    from covey.llm.engine.paged_engine import PagedEngine
    from covey.llm.engine.protocol import Limits, Request
    from covey.llm.engine.step_runner import Mode
    from covey.llm.model import hardware

    def reply(engine, members, tokens, rows=2):
        engine.generate(members, [Request(x, [5, 6, 7], tokens, lambda _: None, 1.0) for x in range(rows)])

    limits, counter, compile = Limits(16, 2**31), CompileCounter(), torch.compile
    open_engine(network := random_qwen(options, torch.device("cpu"))[1], (), limits)
    engine = PagedEngine(network, (), limits)
    engine.page, engine.runner.modes = 16, [Mode(compiled=True), Mode()]
    with patch.object(torch, "compile", lambda function, **more: compile(function, backend=counter, **more)):
        for rows in 2, 12:
            reply(engine, populations(network)["the default noise"], 2, rows)
    print(
        f"The step is {engine.runner.modes[0]}: {counter.frame_count} graph, {counter.op_count:,} operations"
    )
    del engine, network
    with fake_cuda.gpu() as gpu, patch.object(hardware, "find_dtype", lambda *_: "float32"):
        engine, counts = open_engine(random_qwen(options, fake_cuda.CUDA)[1], (), limits), []
        engine.page, members = 16, populations(engine.network)["the default noise"]
        for tokens in 8, 24:
            before = gpu.reads
            reply(engine, members, tokens)
            counts.append(gpu.reads - before)
    print(f"Blocking copies in 8 tokens: {(counts[1] - counts[0]) / 2:g} (target 1)")


def control(options, name, task, sizes, physics="auto"):
    import jax

    from covey.doctor.checks import opened, speed

    for size in (64, 128) if options.small else sizes:
        settings = {
            "task.name": task,
            "method.name": "openes",
            "method.population": size,
            "model.hidden": [64, 64],
        }
        settings |= {"task.args.max_episode_steps": 20} if options.small else {}
        started = time.perf_counter()
        with opened(settings | {"compute.device": options.device, "compute.physics": physics}) as (
            _,
            trainer,
        ):
            ready = time.perf_counter() - started
            print(f"{size:,} members: {speed(trainer, 'steps', 3)}; {ready:.0f} s to start", flush=True)
            if options.profile:
                with jax.profiler.trace(options.profile / f"{name}-{size}", create_perfetto_trace=True):
                    trainer.step()


PARTS = {
    "language": language,
    "population": lambda x: control(x, "population", "jax:CartPole-v1", (256, 2048, 16_384, 131_072)),
    "mjx": lambda x: control(x, "mjx", "mjx:Hopper-v5", (1024, 8192), "jax"),
    "warp": lambda x: control(x, "warp", "mjx:Hopper-v5", (1024, 8192), "warp"),
    "graph": graph,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["language", "population", "mjx", "warp"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--profile", type=Path)
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    if arguments.profile:
        arguments.profile.mkdir(parents=True, exist_ok=True)
    if len(arguments.parts) == 1:
        PARTS[arguments.parts[0]](arguments)
    else:  # each gets a process, so that PyTorch and JAX do not share the GPU's memory
        for part in arguments.parts:
            print(f"{part}:", flush=True)
            subprocess.run(
                [sys.executable, __file__, part, *(x for x in sys.argv[1:] if x not in PARTS)], check=False
            )
