"""ES, DAPO and supervised training with their defaults, by the clock, on one core each.

    python benchmarks/language_tasks.py [TASK:METHOD ...] [key=value ...] --out DIR [--seeds N ...]
        [--banking77 FOLDER] [--xquad FILE]

Two runs train at a time, so run nothing beside it on two cores. Runs that are in --out are continued, not
repeated. The routing task needs BANKING77's train.csv and test.csv (Casanueva et al. 2020), and xquad needs
xquad.en.json (Artetxe et al. 2019), which is split here by article.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

COMMON = "model.name=HuggingFaceTB/SmolLM2-135M-Instruct compute.workers=1 eval.every=0 budget.minutes=4"
LETTER = Path(__file__).with_name("letter_task.py")
TASKS = {
    "routing": "task.name=dataset task.max_tokens=8 eval.episodes=160",
    "xquad": "task.name=dataset task.reward=f1 task.max_tokens=16 eval.episodes=64",
    "concision": "task.name=concision eval.episodes=64",
    "letter": f"task.name={LETTER}:Letter task.max_tokens=32 eval.episodes=32",
}
CASES = [
    *(
        f"{task}:{method}"
        for task in ("routing", "xquad", "concision")
        for method in ("lora-es", "dapo", "sft")
    ),
    *(f"letter:{method}" for method in ("lora-es", "lowrank-es", "full-es", "quantized-es", "dapo", "joint")),
]
TEAMS = {
    "card_arrival": "delivery",
    "exchange_rate": "exchange",
    "pin_blocked": "locked",
    "request_refund": "refund",
    "lost_or_stolen_card": "stolen",
    "terminate_account": "closing",
}
QUESTION = "Which team handles this message: delivery, exchange, locked, refund, stolen or closing?"
ARTICLES = {"train": slice(30), "test": slice(38, None)}  # those between are for choosing settings


def routing(folder, split):
    with (folder / f"{split}.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in TEAMS]
    return [(f"Message: {x['text']}\n\n{QUESTION} Answer with one word.", TEAMS[x["category"]]) for x in rows]


def xquad(file, split):
    return [
        (
            f"{paragraph['context']}\n\nQuestion: {one['question']}\nAnswer with a few words from the text.",
            one["answers"][0]["text"],
        )
        for article in json.loads(file.read_bytes())["data"][ARTICLES[split]]
        for paragraph in article["paragraphs"]
        for one in paragraph["qas"]
    ]


def data_words(task, options):
    """Write a task's rows beside the runs, and return the settings that name them."""
    rows, source = {"routing": (routing, options.banking77), "xquad": (xquad, options.xquad)}.get(
        task, (None, None)
    )
    if rows and not source:
        sys.exit(f"{task} needs its data. See --help.")
    words = []
    for split in ("train", "test") if rows else ():
        file = options.out.resolve() / f"{task}-{split}.jsonl"
        if not file.exists():
            lines = (json.dumps({"prompt": x, "answer": y}) + "\n" for x, y in rows(source, split))
            file.write_text("".join(lines))
        words.append(f"task.{split}={file}")
    return words


def train(words, out):
    """Return a run's first and last evaluations. A run that stopped itself is scored where it stopped."""
    covey = [sys.executable, "-m", "covey"]
    with out.with_suffix(".log").open("a") as log:
        if subprocess.call([*covey, "train", *words, "--out", str(out)], stdout=log, stderr=log):
            steps = f"budget.steps={RunFolder(out).index().latest}"
            subprocess.check_call([*covey, "resume", str(out), steps], stdout=log, stderr=log)
    first, *_, last = RunFolder(out).rows()
    return first, last


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--banking77", type=Path)
    parser.add_argument("--xquad", type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    overrides = [word for word in options.words if "=" in word]
    commands = {}
    for case in [word for word in options.words if "=" not in word] or CASES:
        task, method = case.split(":")
        commands[case] = [
            *COMMON.split(),
            *TASKS[task].split(),
            *data_words(task, options),
            f"method.name={method}",
            *(["task.max_tokens=64"] if case == "xquad:sft" else []),  # it must fit the longest answer
        ]
    print(cpu_name())
    with ThreadPoolExecutor(2) as pool:
        runs = {
            (case, seed): pool.submit(
                train, [*words, f"seed={seed}", *overrides], options.out / f"{case.replace(':', '-')}-{seed}"
            )
            for seed in options.seeds
            for case, words in commands.items()
        }
        for case in commands:
            firsts, lasts = zip(*(runs[case, seed].result() for seed in options.seeds), strict=True)
            rewards = [row["eval/reward"] for row in lasts]
            seeds = ", ".join(
                f"{x['eval/reward']:.3f} ({x['step']} steps, {x['seconds']:.0f} s)" for x in lasts
            )
            print(
                f"{case}: {firsts[0]['eval/reward']:.3f} to {statistics.fmean(rewards):.3f}; {seeds}",
                flush=True,
            )


if __name__ == "__main__":
    main()
