"""The resources that one Ray worker needs, and how many workers a cluster has room for."""

import os
from collections.abc import Mapping
from typing import NamedTuple, Self

import ray

from covey import catalog
from covey.errors import UsageError
from covey.recipe.settings import Recipe
from covey.reference import DEVICE_PREFIXES

_ENOUGH = 0.9  # the share of the cores that larger workers must still use


class Resources(NamedTuple):
    cores: int
    gpu: bool
    variables: dict[str, str]

    @classmethod
    def of(cls, recipe: Recipe, whole_nodes: bool = False) -> Self:
        """With `whole_nodes`, workers are as large as the nodes allow, unless the recipe sizes them."""
        compute, on_device = recipe.compute, recipe.task.name.startswith(DEVICE_PREFIXES)
        offered = bool(ray.cluster_resources().get("GPU")) and (on_device or recipe.field == catalog.LANGUAGE)
        gpu = compute.device == "cuda" or (compute.device == "auto" and offered)
        variables = {} if gpu else {"JAX_PLATFORMS": "cpu"}
        variables |= {"HOME": os.path.expanduser("~")} if compute.ray == "local" else {}
        is_free = whole_nodes and compute.ray != "local" and not (compute.workers or compute.cores)
        resources = cls(_node_cores(gpu) if is_free else compute.worker_cores, gpu, variables)
        if not resources.capacity():
            raise UsageError(
                f"No node of the Ray cluster has {resources}, which each worker needs. Add such a node, or "
                + ('set compute.device = "cpu".' if gpu else "lower compute.cores.")
            )
        return resources

    def capacity(self) -> int:
        """Count the workers that the cluster could hold if it were idle."""
        return sum(map(self.room, _nodes()))

    def room(self, resources: Mapping[str, float]) -> int:
        by_cores = int(resources.get("CPU", 0)) // self.cores
        return min(by_cores, int(resources.get("GPU", 0))) if self.gpu else by_cores

    def __str__(self) -> str:
        cores = "1 core" if self.cores == 1 else f"{self.cores} cores"
        return f"a GPU and {cores}" if self.gpu else cores


def _nodes() -> list[Mapping[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _node_cores(gpu: bool) -> int:
    """Return the largest size of worker that leaves few cores, and no GPU, unused.

    The driver's time grows with the number of workers.
    """
    nodes = [(int(x.get("CPU", 0)), int(x.get("GPU", 0))) for x in _nodes()]
    if ray.available_resources().get("CPU", 0) < sum(cores for cores, _ in nodes):
        return 1  # other jobs hold some cores, and Ray does not say on which nodes
    if gpu:
        return max(min((cores // gpus for cores, gpus in nodes if gpus), default=1), 1)
    counts = [cores for cores, _ in nodes]
    sizes = range(max(counts, default=1), 0, -1)
    return next((x for x in sizes if sum(cores - cores % x for cores in counts) >= _ENOUGH * sum(counts)), 1)
