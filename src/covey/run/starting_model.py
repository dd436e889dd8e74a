"""Loads the model that model.init names."""

from pathlib import Path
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
    source = Path(recipe.model.init)
    try:
        is_checkpoint = (source / checkpoint.MANIFEST).exists()
        return _check_field(
            checkpoint.load_model(source) if is_checkpoint else RunFolder(source).model()[0], recipe
        )
    except UsageError as error:
        raise UsageError(f"model.init: {error}") from None


def _check_field(model: Any, recipe: Recipe) -> Any:
    if (field := catalog.MODEL_KINDS[model.kind][1]) != recipe.field:
        raise UsageError(
            f"The model is for {field.name} tasks, and the recipe is for {recipe.field.name}. "
            f"Use a {field.name} task, with a method such as method.name={field.default_method}."
        )
    return model
