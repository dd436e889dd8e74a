"""The PyTorch engine against vLLM, on the steps of one recipe, and what vLLM's adapters cost.

    python benchmarks/engines.py [RECIPE] [key=value ...] [--steps N]

On a GPU, try: engines.py concision-lora-es model.name=Qwen/Qwen2.5-1.5B-Instruct method.population=128
Each engine has a process of its own, so that it has all the memory. The first step is not timed.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run.assembly import assembled


def measure(engine: str, words: list[str], steps: int) -> float:
    name = next((word for word in words if "=" not in word), "concision-lora-es")
    overrides = loading.parse_overrides([word for word in words if "=" in word]) | {"compute.engine": "vllm"}
    # Both engines get the defaults that vLLM can serve.
    tables = validate(loading.override(loading.read(name), overrides)).tables()
    recipe, started = validate(loading.override(tables, {"compute.engine": engine})), time.perf_counter()
    with assembled(recipe, Path.cwd(), None, None) as (task, trainer):
        start_up, first = time.perf_counter() - started, trainer.step()
        task.engine.adapter_seconds, started = 0.0, time.perf_counter()
        tokens = sum(trainer.step()["samples"] for _ in range(steps))
        seconds = time.perf_counter() - started
        print(
            f"{engine} on {task.versions['device']}: {tokens / seconds:,.0f} tokens/s, "
            f"{seconds / steps:.1f} s a step, {start_up:.0f} s to start; "
            f"the first step's reward is {first['train/reward']:.4f}"
        )
        if engine == "vllm":
            each = task.engine.adapter_seconds / steps
            print(f"Adapters take {each:.2f} s, {each * steps / seconds:.1%} of a step; target 3%")
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--steps", type=int, default=3)
    options, rates = parser.parse_args(), {}
    for engine in ("torch", "vllm"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rates[engine] = process.submit(measure, engine, options.words, options.steps).result()
    print(f"vLLM is {rates['vllm'] / rates['torch']:.2f} times as fast")


if __name__ == "__main__":
    main()
