"""What the names in a recipe stand for. Nothing here is imported until it is named."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

from covey.errors import UsageError, suggest


class MethodEntry(NamedTuple):
    settings: str
    trainer: str


_CONTROL_ES = "covey.control.es:EsTrainer"

METHODS = {
    "ars": MethodEntry("covey.evolution.ars:Ars", _CONTROL_ES),
    "openes": MethodEntry("covey.evolution.openes:OpenEs", _CONTROL_ES),
}
DEFAULT_METHOD = "ars"

# The Gymnasium tasks that have a twin on mujoco.batch.
STOCK_ROBOTS = {
    f"{name}-v5": f"covey.control.stock:{name}"
    for name in (
        "Ant",
        "HalfCheetah",
        "Hopper",
        "Humanoid",
        "InvertedDoublePendulum",
        "InvertedPendulum",
        "Swimmer",
        "Walker2d",
    )
}

TASK_FORMS = {
    "gym:ID": "Any registered Gymnasium environment. task.args goes to gymnasium.make.",
    "gym:module:ID": "The same, after importing the module that registers it.",
    "file.py:Name": "Your own Gymnasium environment or covey.Robot. task.args goes to its constructor.",
}

MODEL_KINDS = {"policy": "covey.control.policy:Policy"}


def method_class(name: str) -> Any:
    if name not in METHODS:
        raise UsageError(f'method.name = "{name}" is not a method. {suggest(name, METHODS)}')
    return resolve_name(METHODS[name].settings)


def trainer_class(method: str) -> Any:
    return resolve_name(METHODS[method].trainer)


def task_class(name: str) -> Any:
    if name.startswith("gym:") or split_file_name(name):
        return resolve_name("covey.control.task:ControlTask")
    if name.endswith(".py"):
        raise UsageError(f'task.name = "{name}" needs the name of a class too, as in "{name}:MyEnv".')
    guess = f'"gym:{name.rpartition(":")[2]}"'
    raise UsageError(
        f'task.name = "{name}" is not a task. Write one of {", ".join(TASK_FORMS)}; perhaps {guess}.'
    )


def model_class(kind: str) -> Any:
    if kind not in MODEL_KINDS:
        raise UsageError(f'This version of Covey cannot open a model of the kind "{kind}". Upgrade Covey.')
    return resolve_name(MODEL_KINDS[kind])


def split_file_name(name: str) -> tuple[str, str] | None:
    """The two halves of `file.py:Name`, or None for any other form."""
    file, _, attribute = name.rpartition(":")
    return (file, attribute) if file.endswith(".py") and not name.startswith("gym:") else None
