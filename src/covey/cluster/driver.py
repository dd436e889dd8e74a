"""A task and a trainer whose episodes are played by Ray workers. The driver's replica is the one saved."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from covey import catalog
from covey.cluster.connection import connected
from covey.cluster.replica import GradesGroups, ReplicaJob
from covey.cluster.resources import Resources
from covey.cluster.transfer import Listing, Snapshot
from covey.cluster.update_log import UpdateLog
from covey.cluster.worker_pool import RayWorkerPool
from covey.recipe.loading import method_names
from covey.recipe.settings import Recipe
from covey.run import provenance
from covey.run.assembly import assembled
from covey.run.protocols import Arrays, Distributable, DistributableTask, Evaluation, Row, divided


class RayTrainer:
    def __init__(self, trainer: Distributable, crew: RayWorkerPool) -> None:
        self._trainer, self.crew, self.checks = trainer, crew, trainer.checks
        self.model, self.state, self.blocks = trainer.model, trainer.state, trainer.blocks

    def step(self) -> Row:
        shares = self._trainer.partition(max(self.crew.ready, 1))
        row = self._trainer.apply(*self._scores([ReplicaJob(members) for members in shares]))
        self.crew.announce()
        return row

    def probe(self) -> Row:
        def play(members: range, trial: Any) -> list[Any]:
            shares = divided(len(members), max(self.crew.ready, 1))
            return self._scores([ReplicaJob(some, trial=trial) for some in shares])

        row = self._trainer.probe(play)
        self.crew.announce()
        return row

    def _scores(self, jobs: list[ReplicaJob]) -> list[Any]:
        """The workers grade the groups too, since a reward may be as slow as the episodes."""

        def grade(groups: list[Any]) -> list[Any]:
            return self.crew.run([ReplicaJob(range(0), group=group) for group in groups])

        scores = self.crew.run(jobs)
        return [self._trainer.graded(scores, grade)] if isinstance(self._trainer, GradesGroups) else scores


class RayTask:
    def __init__(self, task: DistributableTask, trainer: Distributable, crew: RayWorkerPool) -> None:
        self._task, self._trainer, self._crew = task, trainer, crew
        self.packages, self.files, self.versions = (*task.packages, "ray"), task.files, task.versions

    def evaluate(self, model: Any) -> Evaluation:
        other = None if model is self._trainer.model() else Snapshot.of(model, {})
        shares = self._task.partition(max(self._crew.ready, 1))
        return self._task.merge_evaluations(
            *self._crew.run([ReplicaJob(episodes, True, other) for episodes in shares])
        )


@contextmanager
def assembled_on_ray(
    recipe: Recipe, directory: Path, start: Any, state: Arrays | None
) -> Iterator[tuple[RayTask, RayTrainer]]:
    with connected(recipe.compute):
        needs = Resources.of(recipe)
        if needs.gpu and recipe.field == catalog.LANGUAGE and not start:
            recipe = _with_gpu_dtype(recipe)
        # The driver only updates, and leaves every GPU to the workers.
        own = _placed(recipe, device="cpu", engine="torch")
        with assembled(own, directory, start, state) as (task, trainer):
            tables = _placed(recipe, device="cuda" if needs.gpu else "cpu").tables()
            listing = _listing(recipe, task, trainer, directory)
            most = dict(recipe.method)["population"]
            with closing(
                RayWorkerPool(tables, recipe.compute, needs, listing, UpdateLog(trainer), most)
            ) as crew:
                crew.start()
                yield RayTask(task, trainer, crew), RayTrainer(trainer, crew)


def _with_gpu_dtype(recipe: Recipe) -> Recipe:
    """The driver makes the model on its CPU, where "auto" would not be what the workers' GPUs want."""
    if dict(recipe.model)["dtype"] != "auto":
        return recipe
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"dtype": "bfloat16"})})


def _placed(recipe: Recipe, **settings: str) -> Recipe:
    compute = recipe.compute.model_copy(update={"workers": recipe.compute.cores, **settings})
    return recipe.model_copy(update={"compute": compute})


def _listing(recipe: Recipe, task: DistributableTask, trainer: Any, directory: Path) -> Listing:
    """All the user's files but a language model's, which are too large to send."""
    hashes = provenance.surroundings(task, method_names(recipe.tables()).values()).files
    unsent = set(map(str, trainer.model().base_files())) if recipe.field == catalog.LANGUAGE else set()
    return Listing.of({path: digest for path, digest in hashes.items() if path not in unsent}, directory)
