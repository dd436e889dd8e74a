"""The resources that one Ray worker needs, and how many workers a cluster has room for."""

import os
from collections.abc import Mapping
from typing import NamedTuple, Self

import ray

from covey import catalog
from covey.errors import UsageError
from covey.recipe.settings import Recipe
from covey.reference import DEVICE_PREFIXES


class Resources(NamedTuple):
    cores: int
    gpu: bool
    variables: dict[str, str]

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        compute, on_device = recipe.compute, recipe.task.name.startswith(DEVICE_PREFIXES)
        offered = bool(ray.cluster_resources().get("GPU")) and (on_device or recipe.field == catalog.LANGUAGE)
        gpu = compute.device == "cuda" or (compute.device == "auto" and offered)
        variables = {} if gpu else {"JAX_PLATFORMS": "cpu"}
        variables |= {"HOME": os.path.expanduser("~")} if compute.ray == "local" else {}
        resources = cls(compute.cores, gpu, variables)
        if not resources.capacity():
            raise UsageError(
                f"No node of the Ray cluster has {resources}, which each worker needs. Add such a node, or "
                + ('set compute.device = "cpu".' if gpu else "lower compute.cores.")
            )
        return resources

    def capacity(self) -> int:
        """Count the workers that the cluster could hold if it were idle."""
        return sum(self.room(node["Resources"]) for node in ray.nodes() if node["Alive"])

    def room(self, resources: Mapping[str, float]) -> int:
        by_cores = int(resources.get("CPU", 0)) // self.cores
        return min(by_cores, int(resources.get("GPU", 0))) if self.gpu else by_cores

    def __str__(self) -> str:
        cores = "1 core" if self.cores == 1 else f"{self.cores} cores"
        return f"a GPU and {cores}" if self.gpu else cores
