"""A lora-es step that reads each prompt once, against one with plain noise, where every member reads it.

    python benchmarks/shared_prompt.py [--repeats N] [--prompts N]

The prompts have about 200 tokens, the replies exactly 8, and the population 32 members.
"""

import argparse
import statistics
import time
from pathlib import Path
from pkgutil import resolve_name

from covey.llm.tasks.words import common_words
from covey.recipe.validation import validate
from covey.run.assembly import open_task
from covey.run.provenance import cpu_name


class Long:
    def problem(self, random):
        return " ".join(random.sample(common_words(3, 4), 162))

    def play(self, problem):
        reply = yield problem
        return len(reply)


def opened(prompts, **method):
    recipe = validate(
        {
            "task": {"name": f"{__file__}:Long", "max_tokens": 8},
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            "method": {"name": "lora-es", "population": 32, "prompts": prompts, **method},
            "compute": {"device": "cpu"},
        }
    )
    task = open_task(recipe, Path.cwd())
    trainer = resolve_name(recipe.method.trainer)(recipe, task, task.first_model(None))
    task.engine.stops = frozenset()
    return task, trainer


def seconds(trainer):
    started = time.perf_counter()
    trainer.step()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=4)
    options = parser.parse_args()
    (task, shared), (_, plain) = opened(options.prompts), opened(options.prompts, sigma=0.022)
    lengths = [len(task.chat.encode([{"role": "user", "content": x.data}])) for x in task.training(0, 4)]
    print(f"{cpu_name()}; prompts of {lengths} tokens. Step 1, with calibration: {seconds(shared):.1f} s")
    pairs = [(seconds(shared), seconds(plain)) for _ in range(options.repeats)]
    ratios = [theirs / ours for ours, theirs in pairs]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"{ours:.1f} s a step against {theirs:.1f} s")
    print(f"Ratio (target 10): {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})")


if __name__ == "__main__":
    main()
