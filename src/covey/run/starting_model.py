"""Loads the model that model.init names."""

import os
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from covey import catalog
from covey.errors import UsageError
from covey.recipe.settings import Recipe
from covey.run import checkpoint
from covey.run.folder import RunFolder


def starting_model(recipe: Recipe) -> Any | None:
    """Load the model that model.init names, if any."""
    if not recipe.model.init:
        return None
    try:
        model = _load(Path(recipe.model.init), recipe)
        _check_field(model.kind, recipe)
    except UsageError as error:
        raise UsageError(f"model.init: {error}") from None
    return model


def _load(source: Path, recipe: Recipe) -> Any:
    run = RunFolder(source)
    if os.path.exists(source / checkpoint.MANIFEST):
        return checkpoint.load_model(source)
    # Stable-Baselines3 adds the suffix by itself, and RL Zoo keeps a folder of the same name beside the zip.
    archive = next(filter(os.path.isfile, (source, Path(f"{source}.zip"))), None)
    if archive and not run.is_run():
        _check_field("policy", recipe)
        normalize = recipe.model.model_dump(exclude_unset=True).get("normalize")
        # `control` is a layer above this one, so it is found by name.
        return resolve_name("covey.control.policy.sb3.convert:load")(archive, normalize)
    if source.suffix == ".zip" and not os.path.exists(source):
        raise UsageError(f"There is no file at {source}. Check the path.")
    return run.model()[0]


def _check_field(kind: str, recipe: Recipe) -> None:
    if (field := catalog.MODEL_KINDS[kind][1]) != recipe.field:
        raise UsageError(
            f"The model is for {field.name} tasks, and the recipe is for {recipe.field.name}. "
            f"Use a {field.name} task, with a method such as method.name={field.default_method}."
        )
