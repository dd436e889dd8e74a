"""How quickly the command answers, and how time and memory grow with the population and the steps.

python benchmarks/scaling.py
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import psutil
from speed import spread

from covey.run.folder import RunFolder
from covey.run.provenance import cpu_name

COVEY = [sys.executable, "-m", "covey"]
ANSWERS = [
    "--help",
    "train hopper-ars method.sigm=0.1",
    "train hopper-ars method.population=15",
    "train task.name=gym:HalfCheetah-v1",
]
# Tasks whose episodes never end early, so that ten times the members is ten times the work.
TASKS = {"gym:HalfCheetah-v5": "ars", "gym:Pendulum-v1": "openes"}
SIZES = [(64, 30), (640, 30), (64, 300)]  # members, steps
REPEATS = 5


def answer_seconds(words: str) -> float:
    started = time.perf_counter()
    subprocess.run([*COVEY, *words.split()], capture_output=True)
    return time.perf_counter() - started


def train(task: str, method: str, members: int, steps: int) -> tuple[float, float]:
    """Training seconds, and the peak resident MiB of the command and its workers together."""
    settings = f"task.name={task} task.args.max_episode_steps=20 method.name={method} compute.workers=2"
    settings += f" method.population={members} method.sigma=0.03 budget.steps={steps}"
    with tempfile.TemporaryDirectory() as out:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process, peak = psutil.Popen([*COVEY, "train", *settings.split(), "--out", out], **quiet), 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
            time.sleep(0.25)
        assert process.returncode == 0
        return RunFolder(out).index().row["seconds"], peak / 2**20


def main() -> None:
    print(cpu_name())
    for words in ANSWERS:
        print(f"covey {words}: {spread([answer_seconds(words) for _ in range(9)], '.2f')} s, target 0.5")
    for task, method in TASKS.items():
        repeats = np.array([[train(task, method, *size) for size in SIZES] for _ in range(REPEATS)])
        for place, (members, steps) in enumerate(SIZES):
            seconds, memory = np.median(repeats[:, place], axis=0)
            longer, larger = (repeats[:, place] / repeats[:, 0]).T.tolist()
            print(
                f"{task}, {method}, {members} members, {steps} steps: {seconds:.1f} s, "
                f"{spread(longer, '.1f')} times; {memory:.0f} MiB, {spread(larger, '.2f')} times",
                flush=True,
            )


if __name__ == "__main__":
    main()
