"""Draw the charts of performance.md from the manual's own tables, so that each figure is written once."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
# Each ratio's label, its section of benchmarks.md, the start of its row, and which of such rows it is.
RATIOS = [
    ("ARS, HalfCheetah / sb3-contrib", "MuJoCo speed", "HalfCheetah-v5", -1),
    ("ARS, Hopper / sb3-contrib", "MuJoCo speed", "Hopper-v5", -1),
    ("OpenES, CartPole, 4,096 members / evosax", "The compiled path", "| 4,096", 0),
    ("OpenES, CartPole, 128 members / evosax", "The compiled path", "CartPole, fixed length", 0),
    ("The same with a tiny policy / evosax", "The compiled path", "CartPole, fixed length", 1),
    ("PPO, CartPole / Stable-Baselines3", "RL speed", "`cartpole-ppo` ", 0),
    ("PPO, Hopper / Stable-Baselines3", "RL speed", "`hopper-ppo`", 0),
    ("SAC, HalfCheetah / Stable-Baselines3", "RL speed", "`halfcheetah-sac`", 0),
    ("PPO, CartPole in JAX / rejax", "RL speed", "The same, against rejax", 0),
    ("CEM-RL / EvoRL", "Hybrids", "`cem-rl`, 200 updates, 64", 0),
    ("LoRA ES / a loop with PEFT", "Language speed", "A loop over members", 0),
    ("DAPO / TRL", "DAPO", "Covey", 0),
]


def rows(page, section):
    text = (DOCS / page).read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    return [line.removeprefix("| ") for line in text.splitlines() if line.startswith("| ")]


def ratio(section, start, which):
    """Return the median, the least and the most of a row's first ratio."""
    row = [row for row in rows("benchmarks.md", section) if row.startswith(start)][which]
    return [float(number) for number in re.search(r"([\d.]+) \(([\d.]+) to ([\d.]+)\)", row).groups()]


def speed():
    figure = Figure((8, 4.6), layout="constrained")
    axes = figure.subplots()
    for label, *source in reversed(RATIOS):
        median, least, most = ratio(*source)
        axes.errorbar(median, label, xerr=[[median - least], [most - median]], fmt="o", color="C0")
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="Times as fast as the peer")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.grid(axis="x", alpha=0.3)
    return figure


def scores():
    tasks = {}
    for row in rows("performance.md", "ES against RL")[1:]:
        task, method, _, seeds, *_ = (cell.strip(" `") for cell in row.split("|"))
        rewards = [float(seed.replace(",", "")) for seed in seeds.split(", ")]
        tasks.setdefault(task or [*tasks][-1], {})[method] = rewards
    figure = Figure((8, 2.8), layout="constrained")
    for axes, (task, methods) in zip(figure.subplots(1, len(tasks)), tasks.items(), strict=True):
        for place, (method, rewards) in enumerate(methods.items()):
            axes.bar(method, sum(rewards) / len(rewards), color=f"C{place}", alpha=0.6)
            axes.plot([method] * len(rewards), rewards, "k.")
        axes.set_title(task)
    figure.supylabel("Reward (dots are seeds)", fontsize="medium")
    return figure


if __name__ == "__main__":
    for chart in (speed, scores):
        chart().savefig(DOCS / "images" / f"{chart.__name__}.png", dpi=110)
