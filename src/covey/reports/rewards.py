"""What decides a run's reward. Runs that differ in it are never ranked together."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from covey import catalog
from covey.recipe.loading import METHOD_KEYS
from covey.recipe.validation import spell
from covey.reference import CONTROL_PREFIXES, file_of
from covey.run.places import PATH_KEYS
from covey.run.provenance import Dependencies

Reward = dict[str, str]  # a value for each thing that it depends on, such as "task.args.bonus" or "env.py"

# These change how a model plays or what happens when the task fails, and not what an episode earns.
_NOT_THE_REWARD = ("task.name", "task.system", "task.timeout", "task.on_error")
_VERSION = "Covey"
SCORING = "scoring"  # only a run whose reward has changed, though none of its files shows it, has this
_MODEL_FILES = (".json", ".jinja", ".safetensors", ".txt", ".model")  # those of a base model in a folder


def reward_of(settings: Mapping[str, Any], surroundings: Dependencies) -> Reward:
    """From a recipe's settings, by their dotted keys. Files count by name and contents, wherever they lie."""
    ignored = (*_NOT_THE_REWARD, *["task.train"] * ("task.test" in settings))
    task = {key: x for key, x in settings.items() if key.startswith("task.")}
    reward = {key: short(key, x) for key, x in task.items() if key not in ignored}

    def names(keys: Sequence[str]) -> set[str]:
        values = (one for key in keys for one in _listed(settings.get(key, "")))
        return {Path(file_of(value)).name for value in values}

    others = names([*METHOD_KEYS, "model.network", *ignored]) - names(
        ["task.name", "task.reward", "task.test"]
    )
    files = {Path(path): digest for path, digest in surroundings.files.items()}
    models = {path.parent for path in files if path.suffix == ".safetensors"}
    digests = defaultdict(list)
    for path, digest in files.items():
        if path.name not in others and not (path.parent in models and path.suffix in _MODEL_FILES):
            digests[path.name].append(digest[:8])
    reward |= {name: " ".join(sorted(some)) for name, some in digests.items()}
    name = str(settings.get("task.name"))
    if name.startswith(catalog.VERIFIERS):  # the environment's package holds the reward
        words = re.split("[:/@]", name.replace("-", "_").lower())[1:]
        reward |= {package: x for package, x in surroundings.versions.items() if package in words}
    # A release may correct a grader, or how a user's environment is scored. The stock robots stay the same.
    if digests or not name.startswith(CONTROL_PREFIXES):
        reward[_VERSION] = ".".join(surroundings.versions.get("covey", "").split(".")[:2])
    return reward


def differences(rewards: Sequence[Reward]) -> list[str]:
    """What they disagree on. A file that only some have listed is no disagreement, but a setting is."""
    keys = dict.fromkeys(key for reward in rewards for key in reward)

    def values(key: str) -> set[str | None]:
        always = key == SCORING or key.startswith("task.")
        return {reward.get(key) for reward in rewards if always or key in reward}

    return [key for key in keys if len(values(key)) > 1]


def short(key: str, value: object) -> str:
    """A setting's value, with any path cut to its last part."""
    if key in PATH_KEYS and isinstance(value, list):
        return spell([short(key, one) for one in value])
    if not isinstance(value, str):
        return spell(value)
    prefix = "mjx:" if value.startswith("mjx:/") else ""
    path = value.removeprefix(prefix)
    return prefix + Path(path).name if key in PATH_KEYS and path.startswith("/") else value


def _listed(value: object) -> list[str]:
    return [str(one) for one in value] if isinstance(value, list) else [str(value)]
