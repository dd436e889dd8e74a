"""A task and a trainer whose episodes run on Ray workers. Checkpoints come from the driver's replica."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import loky
import ray
from ray.exceptions import RayError

from covey import catalog
from covey.cluster.connection import cause_of, connected
from covey.cluster.jobs import EvaluateJob, GradeJob, RemoteTask, RemoteTrainer, ScoreJob, distributable
from covey.cluster.resources import Resources
from covey.cluster.transfer import Listing, Snapshot
from covey.cluster.update_log import UpdateLog
from covey.cluster.worker_pool import RayWorkerPool
from covey.errors import UsageError
from covey.recipe.settings import Recipe
from covey.run import provenance
from covey.run.assembly import assembled
from covey.run.protocols import (
    Arrays,
    Evaluation,
    GradesGroups,
    Model,
    PartialResult,
    Row,
    divided,
    merge_results,
)

_PATIENCE = 30  # seconds

log = logging.getLogger(__name__)


class RayTrainer:
    def __init__(self, trainer: RemoteTrainer, pool: RayWorkerPool) -> None:
        self._trainer, self.pool, self.checks = trainer, pool, trainer.checks
        self.model, self.state, self.blocks = trainer.model, trainer.state, trainer.blocks

    def step(self) -> Row:
        reduction = self._trainer.reduce(self._score(self._trainer.partition(max(self.pool.ready, 1))))
        row = reduction.metrics | self._trainer.update(reduction.update)
        self.pool.record_update()
        return row

    def probe(self) -> Row:
        def score(members: range, trial: object) -> PartialResult:
            return self._score(divided(len(members), max(self.pool.ready, 1)), trial)

        row = self._trainer.probe(score)
        self.pool.record_update()
        return row

    def _score(self, parts: list[range], trial: object = None) -> PartialResult:
        answers = self.pool.as_completed([ScoreJob(members, trial) for members in parts])
        result = merge_results(part for _, part in answers)
        if isinstance(self._trainer, GradesGroups):
            result = self._trainer.graded(result, self._grade)
        return result

    def _grade(self, groups: list[object]) -> list[object]:
        """The workers grade the groups too, since a reward may be as slow as the episodes."""
        parts = divided(len(groups), max(self.pool.ready, 1))
        answers = self.pool.run([GradeJob(groups[part.start : part.stop]) for part in parts])
        return [group for answer in answers for group in answer]


class RayTask:
    def __init__(self, task: RemoteTask, trainer: RemoteTrainer, pool: RayWorkerPool) -> None:
        self._task, self._trainer, self._pool = task, trainer, pool
        self.packages, self.files, self.versions = (*task.packages, "ray"), task.files, task.versions

    def evaluate(self, model: Model) -> Evaluation:
        other = None if model is self._trainer.model() else Snapshot.of(model, {})
        jobs = [EvaluateJob(episodes, other) for episodes in self._task.partition(max(self._pool.ready, 1))]
        return self._task.merge_evaluations(*self._pool.run(jobs))


@contextmanager
def assembled_on_ray(
    recipe: Recipe, directory: Path, start: Model | None, state: Arrays | None
) -> Iterator[tuple[RayTask, RayTrainer]]:
    with connected(recipe.compute):
        resources = Resources.of(recipe, whole_nodes=True)
        recipe = _with_compute(recipe, cores=resources.cores)
        on_gpus = resources.gpu and recipe.field == catalog.LANGUAGE
        if on_gpus and not start:
            recipe = _with_gpu_dtype(recipe)
        # The driver only updates, and leaves every GPU to the workers.
        own = _with_compute(
            recipe, device="cpu", engine="torch", workers=min(resources.cores, loky.cpu_count())
        )
        with assembled(own, directory, start, state) as parts:
            task, trainer = distributable(parts)
            device = "cuda" if resources.gpu else "cpu"
            tables = _with_compute(recipe, device=device, workers=resources.cores).tables()
            listing = _listing(recipe, task, trainer, directory)
            population = dict(recipe.method)["population"]
            pool = RayWorkerPool(
                tables, recipe.compute, resources, listing, UpdateLog(trainer, exact=not on_gpus), population
            )
            with closing(pool):
                pool.start()
                yield RayTask(task, trainer, pool), RayTrainer(trainer, pool)


def _with_gpu_dtype(recipe: Recipe) -> Recipe:
    """Resolve model.dtype = "auto" for the workers' GPUs. The driver would resolve it for its own CPU."""
    if dict(recipe.model)["dtype"] != "auto":
        return recipe
    query = ray.remote(num_gpus=1)(resolve_name(recipe.field.task).gpu_dtype)
    try:
        if not ray.wait([call := query.remote()], timeout=_PATIENCE)[0]:
            log.warning("Waiting for the Ray cluster to have a GPU free.")
        dtype = ray.get(call, timeout=recipe.compute.timeout)
    except RayError as error:
        raise UsageError(
            f"No GPU of the Ray cluster could be asked for its dtype: {cause_of(error)} Set model.dtype."
        ) from None
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"dtype": dtype})})


def _with_compute(recipe: Recipe, **settings: object) -> Recipe:
    return recipe.model_copy(update={"compute": recipe.compute.model_copy(update=settings)})


def _listing(recipe: Recipe, task: RemoteTask, trainer: Any, directory: Path) -> Listing:
    """List the user's files, except a language model's weights, which are too large to send."""
    hashes = provenance.dependencies(task, recipe.tables()).files
    unsent = set(map(str, trainer.model().base_files())) if recipe.field == catalog.LANGUAGE else set()
    return Listing.of({path: digest for path, digest in hashes.items() if path not in unsent}, directory)
