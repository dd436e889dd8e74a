"""The policy that a run starts from: a new one, or a saved one that has been checked against the task."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from covey import seeds
from covey.control.envs.batched import EnvInfo
from covey.control.host.pool import WorkerPool
from covey.control.policy import tracing
from covey.control.policy.conv import Conv
from covey.control.policy.custom import CustomNetwork
from covey.control.policy.network import Network
from covey.control.policy.policy import Architecture, Policy
from covey.control.rollout.backend import RolloutBackend
from covey.errors import UsageError
from covey.recipe.settings import Recipe
from covey.recipe.validation import spell
from covey.system import memory

log = logging.getLogger(__name__)
_CHANGEABLE = ("std_floor", "obs_clip")  # the settings that a recipe may change in a trained model


def new_policy(recipe: Recipe, backend: RolloutBackend) -> Policy:
    description, observations, frozen = backend.description, backend.description.observations, {}
    settings = recipe.model.model_dump(exclude={"init"}) | _of_task(description) | {"mask": description.mask}
    architecture = Architecture.of(observations, description.actions, **settings)
    backend.arrange(architecture.layout)
    if code := architecture.code():
        frozen["graph"] = np.frombuffer(tracing.trace(code), np.uint8)
    _check_memory(recipe, backend, architecture, architecture.make_network(frozen))
    if architecture.conv:
        seed = seeds.entropy(recipe.seed, seeds.Stream.WEIGHTS, 1).generate_state(1)[0] // 2
        reference = backend.sample(architecture.reference, int(seed))[:, : architecture.layout.inputs]
        frozen["reference"] = np.ascontiguousarray(reference, observations.dtype)
    rng = np.random.default_rng(seeds.entropy(recipe.seed, seeds.Stream.WEIGHTS))
    return Policy.new(architecture, rng, **frozen)


def checked_policy(recipe: Recipe, backend: RolloutBackend, start: Policy) -> Policy:
    architecture = start.architecture
    # A policy treats observations of one shape alike, whether they are pixels or floats.
    seen = architecture.observations.model_copy(update={"dtype": backend.description.observations.dtype})
    for role, found in (("observations", seen), ("actions", architecture.actions)):
        if found != (required := getattr(backend.description, role)):
            raise UsageError(
                f"The model's {role} are {found}, but those of {recipe.task.name} are {required}. "
                "Use a model that was trained on a task with the same spaces, or add the task.wrappers and "
                "task.args that it was trained with."
            )
    given = recipe.model.model_dump(exclude_unset=True, exclude_none=True, exclude={"init"})
    if given.get("network") == "auto":
        del given["network"]
    if architecture.conv:
        given.pop("normalize", None)
    if architecture.code() and given.get("network") not in ("mlp", "conv"):
        start = _with_code(
            backend, start, {key: given.pop(key) for key in ("network", "args") if key in given}
        )
    given.pop("args", None)  # if the key is still here, its table is empty
    changes = {key: given.pop(key) for key in _CHANGEABLE if key in given}
    for key, value in given.items():
        if (found := getattr(architecture, key)) != value:
            raise UsageError(
                f"model.{key} = {spell(value)}, but the model to start from has {spell(found)}. "
                f"Leave model.{key} out, or set it to that."
            )
    _check_memory(recipe, backend, architecture, start.network)
    for key, value in changes.items():
        if (found := getattr(architecture, key)) != value:
            log.warning(f"The model was trained with model.{key} = {found:g}, and goes on with {value:g}.")
    _check_trainable(recipe, backend.description, architecture)
    old, moments = architecture.layout, start.moments._replace(double=backend.description.double)
    architecture = start.architecture.model_copy(update=changes | _of_task(backend.description))
    if architecture.privileged != old.privileged:
        moments = moments.spliced(old.inputs, old.inputs + old.privileged, architecture.privileged)
    backend.arrange(architecture.layout._replace(observations=backend.description.observations))
    return replace(start, architecture=architecture, moments=moments)


def _of_task(description: EnvInfo) -> dict[str, Any]:
    """Return the parts of an architecture that follow the task, since the weights do not depend on them."""
    return {name: getattr(description, name) for name in ("double", "privileged", "deployment")}


def _check_trainable(recipe: Recipe, description: EnvInfo, architecture: Architecture) -> None:
    if description.mask and not architecture.mask:
        log.warning("The model was trained without the task's action mask, and goes on without it.")
    if architecture.memory:
        try:
            recipe.method.check_memory()
        except ValueError as error:
            raise UsageError(f"The model to start from has memory. {error}") from None


def _with_code(backend: RolloutBackend, start: Policy, named: dict[str, Any]) -> Policy:
    """Return a policy with the user's network, checking the code if the recipe names it or it will be run."""
    policy = replace(start, architecture=Architecture(**dict(start.architecture) | named))
    assert isinstance(policy.network, CustomNetwork)
    code, moved = policy.network.code, policy.architecture != start.architecture
    needed = not isinstance(backend, WorkerPool)  # a device runs the code, but workers run only its graph
    if (needed or moved or (named and code.reference.exists())) and not tracing.agrees(policy.network):
        raise code.fault(
            "does not compute what the model was saved with. Restore that file and its model.args, or "
            "train a new model."
        )
    return policy


def _check_memory(
    recipe: Recipe, backend: RolloutBackend, architecture: Architecture, network: Network
) -> None:
    played = recipe.method.episodes_per_step
    size, at_once = network.size, min(backend.at_once, played)
    if isinstance(backend, WorkerPool):
        at_once = min(at_once, backend.processes * backend.batch(size, 0))
    # Weights are copied as they are built, pickled, received and compacted. Moments are stored, then pooled.
    moments = 5 * architecture.layout.features if architecture.normalize else 0
    needed = 4 * size * (4 * at_once + 8) + 8 * played * (moments + 16)
    keys = "model.args" if isinstance(network, CustomNetwork) else "model.hidden"
    keys += ", model.memory" * bool(architecture.memory) + ", model.history" * (architecture.history > 1)
    if isinstance(network, Conv):
        # In each worker, one member at a time takes the reference batch through its layers.
        passes = backend.processes if isinstance(backend, WorkerPool) else at_once
        image = architecture.layout.inputs + network.workspace
        needed += 4 * passes * architecture.reference * image
        keys += ", model.conv, model.reference"
    if needed > memory.total():
        raise UsageError(
            f"A policy of {size:,} weights, in {played:,} episodes a step, needs about "
            f"{needed / 2**30:,.1f} GiB, and {memory.describe()}. "
            f"Use a smaller {keys}, method.population or compute.chunk."
        )
