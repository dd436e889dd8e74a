"""Runs a sweep's runs on Ray workers. They write to a folder that the nodes share."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ray
from ray.exceptions import RayError

from covey.cluster.connection import HeadLost, cause_of, check_head, connected
from covey.cluster.resources import Resources
from covey.objects import held
from covey.recipe.loading import Tables
from covey.recipe.settings import Recipe
from covey.run.background import SAVING_SECONDS, BackgroundRun, RunHandle
from covey.system.child_process import POLL_SECONDS

_RETRIES = 2  # after a node is lost, a run resumes from its last checkpoint
_CHECK_SECONDS = 1.0


@contextmanager
def on_ray(recipes: list[Recipe]) -> Iterator[tuple[Callable[[Recipe, Path], RunHandle], int]]:
    """Yield a function that starts a run, and the number of runs that fit at once."""
    with connected(recipes[0].compute):
        kinds = {(x.task.name, x.field, x.compute): x for x in recipes}
        resources = {kind: Resources.of(recipe) for kind, recipe in kinds.items()}
        room = recipes[0].compute.workers or max(one.capacity() for one in resources.values())
        yield lambda x, out: _RemoteRun(x, out, resources[x.task.name, x.field, x.compute]), room


class _RemoteRun:
    _checked = 0.0  # when the head was last checked, by any instance

    def __init__(self, recipe: Recipe, out: Path, resources: Resources) -> None:
        tables = recipe.tables()
        tables["compute"] |= {"ray": False, "workers": resources.cores}
        train = ray.remote(num_cpus=resources.cores, num_gpus=int(resources.gpu), max_retries=_RETRIES)(
            _train
        )
        self._call = train.remote(tables, held.packed(tables), out, Path.cwd(), resources.variables)

    def outcome(self) -> str | None:
        if time.monotonic() - _RemoteRun._checked > _CHECK_SECONDS:
            check_head()
            _RemoteRun._checked = time.monotonic()
        try:
            return str(ray.get(self._call)) if ray.wait([self._call], timeout=0)[0] else None
        except RayError as error:
            return f"Its Ray worker failed. {cause_of(error)}"

    def interrupt(self) -> None:
        with suppress(HeadLost):
            check_head()
            ray.cancel(self._call)

    def close(self) -> None:
        with suppress(HeadLost):
            check_head()
            ray.wait([self._call], timeout=SAVING_SECONDS)


def _train(
    tables: Tables, objects: held.Packed, out: Path, directory: Path, variables: dict[str, str]
) -> str:
    if missing := [path for path in (out.parent, directory) if not path.is_dir()]:
        return (
            f"{socket.gethostname()} has no folder {missing[0]}. A sweep on Ray needs --out, the working "
            "directory and your files on a file system that the nodes share."
        )
    held.receive(objects)
    run = BackgroundRun(tables, out, directory, variables)
    try:
        while (outcome := run.outcome()) is None:
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:  # Ray raises this to cancel a task
        run.close()
        raise
    return outcome
