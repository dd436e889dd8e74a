"""Training speed, against bare MuJoCo on the same states and against sb3-contrib's ARS.

    python benchmarks/speed.py [--peers PYTHON] [--only NAME] [--quadruped XML]

The limit replays the very episodes that Covey trained on: `mujoco.batch` gets the recorded controls of the
live episodes, on the same number of threads, with no policy, observations, rewards or update. For the
quadruped of examples/ it gets the torques of each physics step, and the pushes.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from mujoco.batch import Batch

import covey
from covey.control.curriculum import CurriculumTrainer
from covey.control.envs import registry
from covey.control.envs.robot import Random
from covey.control.envs.robot_batch import _columns
from covey.control.es.trainer import ControlEsTrainer
from covey.control.host.episodes import EpisodeJob, play
from covey.control.task import ControlTask
from covey.recipe.validation import validate
from covey.run.progress import Progress
from covey.run.provenance import cpu_name
from covey.run.starting_model import starting_model

CORES = 2
QUADRUPED = f"{Path(__file__).parents[1] / 'examples/quadruped.py'}:Quadruped"
# Task, members, steps, whether to start from a trained policy, and the share of the limit to reach.
# An untrained Hopper falls within a few dozen steps, which is the hardest case for the loop around it.
CASES = [
    ("HalfCheetah-v5", 64, 3, False, 0.85),
    ("Hopper-v5", 64, 20, False, 0.85),
    ("Hopper-v5", 64, 3, True, 0.85),
    ("HalfCheetah-v5", 16, 8, False, 0.75),
    ("Hopper-v5", 16, 30, False, 0.75),
    ("Hopper-v5", 16, 8, True, 0.75),
    (QUADRUPED, 64, 2, False, 0.75),
]
PEER_TARGET = 5


def recipe(task: str, members: int, steps: int, init: Path | None) -> dict:
    return {
        "task": {"name": task, "args": {"max_episode_steps": 250}}
        if task == QUADRUPED
        else {"name": f"gym:{task}"},
        "model": {"init": str(init)} if init else {},
        "method": {"name": "ars", "population": members, "sigma": 0.025, "lr": 0.01},
        "budget": {"steps": steps},
        "eval": {"every": 0, "episodes": 1},
        "compute": {"workers": CORES},
    }


class Recorder(ControlTask):
    """Trains in this process, keeping each step's seeds and controls."""

    def __init__(self, tables: dict) -> None:
        settings = validate(tables)
        super().__init__(settings, Path.cwd())
        first = self.first_model(starting_model(settings))
        self.close()  # its workers would play out of sight
        self.envs, _ = registry.find(settings.task).open(settings.method.population, CORES, lambda _: None)
        self.robot, self.tape = self.envs.robot, []
        trainer = ControlEsTrainer(settings, self, first)
        if self.description.curriculum_samples:
            trainer = CurriculumTrainer(settings, self, trainer)
        self.samples = sum(trainer.step()["samples"] for _ in range(settings.budget.steps))

    def play(self, policy, starts, weights=None, observe=False):
        envs, simulate, controls = self.envs, self.envs._simulate, []
        cells = np.arange(envs._state.size).reshape(envs._state.shape)
        set_here = ["ctrl", *envs.written]
        cells = np.hstack([cells[:, _columns(envs._state, envs._batch.bind(name))] for name in set_here])

        def recorded(group, given, steps):
            envs._state.put(group.controls, given)
            ids, own = group.ids, cells[group.ids]  # in the forms that MuJoCo takes quickest
            controls.append((None if len(ids) == len(starts) else ids, own, envs._state.take(own), steps))
            return simulate(group, given, steps)

        with mock.patch.object(envs, "_simulate", recorded):
            episodes, _ = play(
                envs, EpisodeJob(policy, starts, weights(np.arange(len(starts))), observe, False)
            )
        self.tape.append((self.robot.reset(Random(starts)), controls))
        return episodes


def replay(batch: Batch, start: dict, controls: list) -> float:
    """Seconds that MuJoCo alone takes over one step's episodes. The reset is not timed."""
    batch.reset()
    for name, value in start.items():
        setattr(batch, name, value)
    batch.forward()
    state, started = batch.state, time.perf_counter()
    for ids, cells, values, steps in controls:
        state.put(cells, values)
        batch.step(ids, steps)
    return time.perf_counter() - started


def race(tables: dict, recorder: Recorder, out: Path) -> tuple[float, float]:
    """Samples a second of the whole training loop, by the wall clock, and of the limit.

    They take turns step by step, so that a machine whose speed drifts treats both alike. One more step is
    run than is timed, since a run's last step includes an evaluation.
    """
    robot, steps = recorder.robot, len(recorder.tape)
    batch = Batch(robot.model, tables["method"]["population"], CORES)
    ours, bare, resumed = 0.0, 0.0, 0.0

    def between_steps(_, row: dict, __) -> None:
        nonlocal ours, bare, resumed
        if 1 <= row["step"] <= steps:
            ours += time.perf_counter() - resumed
            bare += replay(batch, *recorder.tape[row["step"] - 1])
        assert row["step"] != steps or row["samples"] == recorder.samples, (
            "the recording is of other episodes"
        )
        resumed = time.perf_counter()

    with mock.patch.object(Progress, "show", between_steps):
        covey.train(tables, {"budget.steps": steps + 1}, out=out, progress=False)
    assert np.array_equal(batch.qpos, recorder.envs._batch.qpos), "the replay left the recorded states"
    return recorder.samples / ours, recorder.samples / bare


def peer(python: str, task: str, members: int, workers: int) -> float:
    script = Path(__file__).with_name("peer_sb3_ars.py")
    done = subprocess.run(
        [python, script, task, str(members), str(workers)], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)["samples_per_second"]


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment that has sb3-contrib")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="run only the tasks whose name holds this")
    parser.add_argument("--quadruped", type=Path, help="the model of a real one, such as the Go2")
    options = parser.parse_args()
    print(f"{cpu_name()}, {CORES} cores; medians of {options.repeats} (least to most)", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(i)) for i in range(10_000))
        hopping = covey.train(recipe("Hopper-v5", 16, 40, None), out=next(folders), progress=False)
        for task, members, steps, trained, target in (case for case in CASES if options.only in case[0]):
            tables = recipe(task, members, steps, hopping if trained else None)
            if task == QUADRUPED and options.quadruped:
                tables["task"]["args"]["xml"] = str(options.quadruped.resolve())
            recorder = Recorder(tables)
            compared = options.peers and members == 64 and not trained and task != QUADRUPED
            tried = {n: peer(options.peers, task, members, n) for n in (1, 2, 3) if compared}
            races, theirs = [], []
            for _ in range(options.repeats):
                races.append(race(tables, recorder, next(folders)))
                if compared:
                    theirs.append(peer(options.peers, task, members, max(tried, key=tried.get)))
            rates, limits = zip(*races, strict=True)
            shares = [rate / most for rate, most in zip(rates, limits, strict=True)]
            print(
                f"{Path(task).name}, {members} members, {'trained' if trained else 'untrained'}: "
                f"{statistics.median(rates):,.0f} samples/s, limit {statistics.median(limits):,.0f}, "
                f"share {spread(shares, '.0%')}, target {target:.0%}",
                flush=True,
            )
            if compared:
                ratios = [rate / other for rate, other in zip(rates, theirs, strict=True)]
                by_workers = ", ".join(f"{rate:,.0f} with {workers}" for workers, rate in tried.items())
                print(f"  sb3-contrib, by workers: {by_workers}; at best {statistics.median(theirs):,.0f}")
                print(f"  ratio {spread(ratios, '.1f')}, target {PEER_TARGET}", flush=True)


if __name__ == "__main__":
    main()
