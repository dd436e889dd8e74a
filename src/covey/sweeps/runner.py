"""Trains a sweep's runs, a few at a time, in a folder that a later command can continue."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import loky

from covey import catalog
from covey.errors import UsageError
from covey.objects import held
from covey.recipe.settings import Recipe
from covey.reference import DEVICE_PREFIXES
from covey.run import loggers
from covey.run.background import BackgroundRun, RunHandle
from covey.run.continuing import check_same, is_done, with_earlier_defaults
from covey.run.folder import RunFolder
from covey.run.launch import check_empty, check_lasting, unusable
from covey.run.progress import Progress, score
from covey.sweeps.plan import Outline, Plan
from covey.system import files, nvidia, signals
from covey.system.child_process import POLL_SECONDS
from covey.system.lock import locked

OUTLINE = "sweep.json"
_OUTLINE_PHRASES = {
    "format": "format is",
    "recipes": "recipes are",
    "fixed": "settings are",
    "varied": "swept keys are",
}

Starter = Callable[[Recipe, Path], RunHandle]

log = logging.getLogger(__name__)


def run(plan: Plan, out: Path, jobs: int | None, visible: bool = True) -> dict[str, str]:
    """Train every run to the end of its budget. Return the error of each failed run, by folder name."""
    if len({recipe.compute.ray for recipe in plan.runs.values()}) > 1:
        raise UsageError("A sweep runs in one place. Give compute.ray one value.")
    for recipe in plan.runs.values():
        loggers.require(recipe.log)
    held.packed([recipe.tables() for recipe in plan.runs.values()])  # this refuses what cannot reach a run
    check_lasting(out)
    _check_folder(plan.outline, out)
    runs = {
        name: with_earlier_defaults(RunFolder(out / name), x, plan.given[name])
        for name, x in plan.runs.items()
    }
    waiting = deque((name, x) for name, x in runs.items() if not _done(RunFolder(out / name), x))
    if not waiting:
        return {}
    with signals.held(), ExitStack() as stack:
        start, capacity = stack.enter_context(_launcher([recipe for _, recipe in waiting], jobs))
        try:
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(out))
            files.write_record(out / OUTLINE, plan.outline)
        except OSError as error:
            raise unusable(out, error) from None
        progress, total, capacity = (
            Progress(visible),
            len(plan.runs),
            min(jobs or capacity, len(waiting)),
        )
        progress.say(f"{len(waiting)} of {total} runs to do, {capacity} at a time, in {out}")
        failures: dict[str, str] = {}
        ended = total - len(waiting)
        for name, failure in _outcomes(waiting, start, capacity, out):
            ended += 1
            failures |= {name: failure} if failure else {}
            index = None if failure else RunFolder(out / name).index()
            result = f"reward {score(index.row)}" if index else f"failed. {failure}"
            progress.say(f"[{ended}/{total}] {name}: {result}")
        return failures


def _outcomes(
    waiting: deque[tuple[str, Recipe]], start: Starter, capacity: int, out: Path
) -> Iterator[tuple[str, str]]:
    running: dict[str, RunHandle] = {}
    try:
        while waiting or running:
            signals.check()
            if waiting and len(running) < capacity:
                name, recipe = waiting.popleft()
                try:
                    running[name] = start(recipe, (out / name).absolute())
                except OSError as error:
                    yield name, f"It could not start: {error}."
                continue
            time.sleep(POLL_SECONDS)
            for name, handle in list(running.items()):
                if (outcome := handle.outcome()) is not None:
                    del running[name]
                    signals.check()  # a scheduler signals the runs too, which must not count as their failure
                    yield name, outcome
    except BaseException:
        for handle in running.values():
            handle.interrupt()
        for handle in running.values():
            handle.close()
        log.warning("The sweep has stopped. The same command continues it.")
        raise


@contextmanager
def _launcher(recipes: list[Recipe], jobs: int | None) -> Iterator[tuple[Starter, int]]:
    """Yield a function that starts a run, here or on Ray, and the number of runs that fit at once."""
    if recipes[0].compute.ray:
        catalog.require("compute.ray needs", "ray", "ray")
        from covey.cluster.sweep import on_ray

        with on_ray(recipes) as cluster:
            yield cluster
        return
    cores = loky.cpu_count()
    # A language model fills the cores or the GPU by itself, and two may not fit in memory.
    cores_per_run = max(x.compute.workers or (cores if x.field == catalog.LANGUAGE else 1) for x in recipes)
    gpus = nvidia.visible() if any(map(_takes_a_gpu, recipes)) else []
    capacity = min(jobs or len(gpus) or max(cores // cores_per_run, 1), len(recipes))
    placed: list[tuple[str, BackgroundRun]] = []

    def start(recipe: Recipe, out: Path) -> BackgroundRun:
        tables = recipe.tables()
        tables["compute"].setdefault("workers", max(cores // capacity, 1))
        if not (gpus and _takes_a_gpu(recipe)):
            return BackgroundRun(tables, out, Path.cwd())
        gpu = min(gpus, key=[gpu for gpu, run in placed if not run.has_ended].count)
        placed.append((gpu, run := BackgroundRun(tables, out, Path.cwd(), {"CUDA_VISIBLE_DEVICES": gpu})))
        return run

    yield start, capacity


def _takes_a_gpu(recipe: Recipe) -> bool:
    """Whether a run would use any GPU that it is shown. One that names its GPU must see them all."""
    computes = recipe.task.name.startswith(DEVICE_PREFIXES) or recipe.method.updates_on_device
    can_use = recipe.field == catalog.LANGUAGE or (computes and nvidia.jax_cuda() is not None)
    return recipe.compute.device in ("auto", "cuda") and can_use


def _check_folder(outline: Outline, out: Path) -> None:
    if not (out / OUTLINE).is_file():
        check_empty(out)
        return
    try:
        earlier = files.read_record(out / OUTLINE, Outline)
    except UsageError:
        raise UsageError(
            f"{out / OUTLINE} is not as Covey writes it, and would be lost. Choose another --out."
        ) from None
    if not any(RunFolder(path).index_file.exists() for path in out.iterdir()):
        return  # no run has started, as after a mistake that affected them all
    for (what, was), (_, now) in zip(earlier, outline, strict=True):
        if was != now:
            raise UsageError(
                f"{out} holds another sweep: its {_OUTLINE_PHRASES[what]} {was}, not {now}. "
                "Choose another --out."
            )


def _done(run: RunFolder, recipe: Recipe) -> bool:
    if not (run.is_run() and run.index()):
        return False
    check_same(run, recipe)
    return is_done(run, recipe)
