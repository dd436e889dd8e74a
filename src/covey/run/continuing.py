"""Decides whether a recipe continues the run in a folder, and whether any budget is left."""

import logging
import os
import shlex
from functools import reduce
from importlib.metadata import version
from typing import cast

from covey import catalog
from covey.errors import UsageError
from covey.objects import held
from covey.recipe.loading import MOVABLE, Tables, flatten, method_names, moved, override
from covey.recipe.settings import Recipe, Settings
from covey.recipe.validation import differences, spell, validate
from covey.run.folder import RunFolder
from covey.run.loop import spent

_CHANGEABLE = ("budget.", "eval.", "checkpoint.", "compute.", "log.", "task.timeout", "task.on_error")
TASK_ARGS = "task.args"

log = logging.getLogger(__name__)


def is_done(run: RunFolder, recipe: Recipe) -> bool:
    """Return whether the budget is used up. A reward from before the user edited their files does
    not count.
    """
    if not (index := run.index()) or "eval/reward" not in index.row:
        return False
    if spent(recipe.budget, index.row | {"eval/reward": None}) >= 1:
        return True
    return spent(recipe.budget, index.row) >= 1 and not (run.edited_files() or run.has_other_args(recipe))


def changeable(recipe: Recipe) -> tuple[str, ...]:
    """Return the prefixes of the keys that a resume may change, because no past step depends on them."""
    method_keys = (f"method.{key}" for key in recipe.method.changeable)
    return *_CHANGEABLE, *method_keys


def check_same(run: RunFolder, recipe: Recipe, resumes: bool = False) -> None:
    """Refuse a recipe that cannot continue this run.

    If the user asked to resume it, a control task's args may differ, and so may an object from Python.
    """
    new_args = resumes and recipe.field == catalog.CONTROL
    # Compare the methods' names first, since reading their settings needs their files, which may be gone.
    methods = method_names(recipe.tables())
    changes = _other_methods(run, methods) or differences(run.recipe(methods), recipe)
    for key, (old, new) in changes.items():
        # A copied run may be given copies of its task's files, wherever those are.
        or_copied = key.startswith("task.") and run.places().has_moved
        relocated = key in (*MOVABLE, "model.init") and moved(old, new, or_copied)
        if relocated and not resumes and held.PREFIX in spell(old):
            raise UsageError(
                f"{run.path} holds a run of another {key}: that was {spell(old)}, and this is {spell(new)}. "
                f'Choose another folder, or go on with the new one by covey.resume(run, {{"{key}": ...}}).'
            )
        # The network came from model.init. The code at the new path is checked against the model's graph.
        inherited = key == "model.network" and old is None
        if not (
            relocated or inherited or key.startswith(changeable(recipe)) or (new_args and key == TASK_ARGS)
        ):
            advice = (
                " `covey resume` can go on with other task.args."
                if key == TASK_ARGS and recipe.field == catalog.CONTROL
                else ""
            )
            raise UsageError(
                f"{run.path} holds a run of another recipe: its {key} is {spell(old)}, "
                f"not {spell(new)}. Choose another --out; "
                f"model.init={shlex.quote(str(run.path))} starts from this run's model.{advice}"
            )


def with_earlier_defaults(run: RunFolder, recipe: Recipe, given: Tables) -> Recipe:
    """Return the recipe with the defaults of the release that began `run`, so the same command continues it.

    `given` holds the user's own tables. Other model and method keys, and task.randomize, keep their values.
    """
    if not (
        os.path.isfile(run.provenance_file) and run.provenance().versions.get("covey") != version("covey")
    ):
        return recipe
    named, former_default = flatten(given).keys(), catalog.CONTROL.unnamed_method
    if not given.get("method") and run.index() and run.methods()["method.name"] == former_default:
        recipe = validate(given | {"method": {"name": former_default}})
    methods = method_names(recipe.tables())
    if not run.index() or _other_methods(run, methods):
        return recipe
    changed = {
        key: old
        for key, (old, new) in differences(run.recipe(methods), recipe).items()
        # A method's default can also be to leave a key unset, and to use others in its place.
        if (key not in named or _same_where_given(recipe, key, old))
        and (
            key.startswith(("method.", "task.randomize"))
            or (key.startswith("model.") and None not in (old, new))
        )
    }
    if not changed:
        return recipe
    settings = ", ".join(f"{key} = {spell(value)}" for key, value in changed.items() if value is not None)
    log.warning(
        f"Another release of Covey began {run.path}, which goes on with its own {settings or 'defaults'}."
    )
    values = flatten(recipe.tables() | {"compute": {}}) | changed
    earlier = validate(override({}, {key: value for key, value in values.items() if value is not None}))
    return recipe.model_copy(update={"task": earlier.task, "model": earlier.model, "method": earlier.method})


def _same_where_given(recipe: Recipe, key: str, old: object) -> bool:
    """Whether a setting with parts, such as a schedule, differs from `old` only in parts left to default."""
    new = reduce(lambda table, name: getattr(table, name, None), key.split("."), cast(object, recipe))
    if not (isinstance(new, Settings) and isinstance(old, dict)):
        return False
    return new.model_dump(exclude_unset=True).items() <= old.items()


def _other_methods(run: RunFolder, methods: dict[str, str]) -> dict[str, tuple[str | None, str]]:
    before = run.methods()
    names = {key: (before.get(key), name) for key, name in methods.items()}
    return {key: pair for key, pair in names.items() if pair[0] != pair[1] and not moved(*pair)}
