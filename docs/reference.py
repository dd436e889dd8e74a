"""Writes reference.md from the settings themselves. `make docs` runs it."""

from pathlib import Path
from pkgutil import resolve_name

from covey import catalog
from covey.manual import method_defaults, setting_rows, summary
from covey.recipe.settings import TABLES, Recipe, TaskSettings
from covey.recipe.validation import spell

OPENING = f"""# Recipe reference

Every key, with its default. [Recipes and commands](recipes.md) gives the syntax, and `covey show NAME`
prints any one part. `make docs` writes this page from the settings in the source.

`seed = 0` stands outside the tables. {Recipe.meaning("seed")}
"""


def section(title, cls, rows, closing=""):
    lines = [f"| `{setting}` | {meaning} |" for setting, meaning in rows]
    table = "\n".join(["| Setting | Meaning |", "|---|---|", *lines])
    return f"### {title}\n\n{summary(cls)}\n\n{table}\n{closing}"


def tables():
    for name, cls in TABLES.items():
        if name != "method":
            yield section(name, cls, setting_rows(f"{name}.", cls, {}))
        if name == "model":
            cls = resolve_name(catalog.LANGUAGE.model_settings)
            yield section("model, for language", cls, setting_rows("model.", cls, {}))


def methods():
    for name in catalog.METHODS:
        cls = catalog.method_class(name)
        table = method_defaults(name)
        model = ", ".join(f"`model.{key} = {spell(x)}`" for key, x in cls.suited_model(table).items())
        closing = f"\nIts own defaults for the model: {model}.\n" if model else ""
        yield section(name, cls, setting_rows("method.", cls, table)[1:], closing)


def tasks():
    for name in [*catalog.LANGUAGE_TASKS, f"{catalog.VERIFIERS}ID"]:
        cls = catalog.task_settings(name, catalog.LANGUAGE)
        own = cls.model_fields.keys() - TaskSettings.model_fields.keys()
        yield section(name, cls, setting_rows("task.", cls, {}, own))


def page():
    parts = [OPENING, "## Tables\n", *tables(), "## Methods\n", *methods(), "## Language tasks\n", *tasks()]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
