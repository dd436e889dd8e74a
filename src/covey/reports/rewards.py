"""Identifies what a run's reward depends on. Runs that differ in that are never ranked together."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from covey import catalog
from covey.objects import held
from covey.recipe.loading import METHOD_KEYS
from covey.recipe.validation import spell
from covey.reference import CONTROL_PREFIXES, file_of
from covey.run.places import PATH_KEYS
from covey.run.provenance import Dependencies

# A value for each thing that the reward depends on, such as "task.args.bonus" or "env.py".
Reward = dict[str, str]

# These keys change how a model acts or what happens when the task fails, but not what an episode earns.
_NOT_THE_REWARD = ("task.name", "task.system", "task.timeout", "task.on_error", "task.draft")
_VERSION = "Covey"
SCORING = "scoring"  # this key is present only if a run's reward changed without any change in its files
_MODEL_FILES = (".json", ".jinja", ".safetensors", ".txt", ".model")  # the files of a local base model


def reward_of(settings: Mapping[str, Any], dependencies: Dependencies) -> Reward:
    """Identify the reward from a recipe's dotted settings. Files count by name and contents, not path."""
    ignored = (*_NOT_THE_REWARD, "task.train") if "task.test" in settings else _NOT_THE_REWARD
    task = {key: x for key, x in settings.items() if key.startswith("task.")}
    reward = {key: short(key, x) for key, x in task.items() if key not in ignored}

    def names(keys: Sequence[str]) -> set[str]:
        values = (one for key in keys for one in _listed(settings.get(key, "")))
        return {Path(file_of(value)).name for value in values}

    others = names([*METHOD_KEYS, "model.network", "model.template", *ignored]) - names(
        ["task.name", "task.reward", "task.tools", "task.test"]
    )
    files = {Path(path): digest for path, digest in dependencies.files.items()}
    models = {path.parent for path in files if path.suffix == ".safetensors"}
    digests = defaultdict(list)
    for path, digest in files.items():
        if path.name not in others and not (path.parent in models and path.suffix in _MODEL_FILES):
            digests[path.name].append(digest[:8])
    reward |= {name: " ".join(sorted(some)) for name, some in digests.items()}
    reward |= _changed_objects(
        {key: task[key] for key in task if key == "task.name" or key not in ignored}, dependencies
    )
    name = str(settings.get("task.name"))
    if name.startswith(catalog.VERIFIERS):  # the environment's package holds the reward
        words = re.split("[:/@]", name.replace("-", "_").lower())[1:]
        reward |= {package: x for package, x in dependencies.versions.items() if package in words}
    # A release may correct a grader, or how a user's environment is scored. The stock robots stay the same.
    if digests or not name.startswith(CONTROL_PREFIXES):
        reward[_VERSION] = ".".join(dependencies.versions.get("covey", "").split(".")[:2])
    return reward


def _changed_objects(settings: Mapping[str, Any], dependencies: Dependencies) -> Reward:
    """Return the digest of each object from Python that has used other values than when it was named."""
    names = re.findall(rf"{held.PREFIX}(\w+)@(\w+)", str([*settings.values()]))
    used = {label: dependencies.versions.get(held.PREFIX + label) for label, _ in names}
    return {f"task.{label} as used": x for label, x in used.items() if x and (label, x) not in names}


def differences(rewards: Sequence[Reward]) -> list[str]:
    """Return the keys on which rewards disagree. A missing setting counts, but a missing file does not."""
    keys = dict.fromkeys(key for reward in rewards for key in reward)

    def values(key: str) -> set[str | None]:
        always = key == SCORING or key.startswith("task.")
        return {reward.get(key) for reward in rewards if always or key in reward}

    return [key for key in keys if len(values(key)) > 1]


def short(key: str, value: object) -> str:
    """Format a setting's value, with any path cut to its last part."""
    if key in PATH_KEYS and isinstance(value, list):
        return spell([short(key, one) for one in value])
    if not isinstance(value, str):
        return spell(value)
    if key in PATH_KEYS and held.label_of(value):
        return value.removeprefix(held.PREFIX)
    prefix = "mjx:" if value.startswith("mjx:/") else ""
    path = value.removeprefix(prefix)
    return prefix + Path(path).name if key in PATH_KEYS and path.startswith("/") else value


def _listed(value: object) -> list[str]:
    return [str(one) for one in value] if isinstance(value, list) else [str(value)]
