"""The text of `covey list` and `covey show`, generated from the settings classes."""

import dataclasses
import inspect
import textwrap
from collections.abc import Container, Iterable, Mapping
from pkgutil import resolve_name
from typing import Any

from covey import catalog
from covey.errors import UsageError, nearest
from covey.recipe import loading, user_method
from covey.recipe.settings import AUTO, TABLES, EnvironmentSettings, MethodSettings, Recipe, Settings
from covey.recipe.validation import automatic, spell, validate
from covey.reference import CONTROL_PREFIXES, Reference

_WIDTH = 100


def listing() -> str:
    tuned = {f"gym:{name}": "On the tuned MuJoCo path." for name in catalog.STOCK_ROBOTS}
    sections = {
        "Methods": {name: summary(catalog.method_class(name)) for name in catalog.METHODS},
        "Tasks": tuned
        | catalog.TASK_FORMS
        | {name: summary(resolve_name(cls)) for name, cls in catalog.LANGUAGE_TASKS.items()},
        "Recipes": {
            name: _first_comment(path.read_text("utf-8")) for name, path in loading.shipped().items()
        },
        "Tables": {name: summary(cls) for name, cls in TABLES.items()},
    }
    blocks = [f"{title}\n{_columns(rows.items())}" for title, rows in sections.items()]
    return "\n\n".join([*blocks, "`covey show NAME` gives the settings of any of these."])


def show(name: str) -> str:
    robots = {f"gym:{robot}".lower(): robot for robot in catalog.STOCK_ROBOTS}
    folded = name.lower()
    file = Reference.parse(name) if name not in catalog.TASK_FORMS else None
    if folded in catalog.METHODS or (file and user_method.is_method(file)):
        return _method(name if file else folded)
    if folded in TABLES:
        tables = [TABLES[folded]]
        if folded == "model":
            tables.append(resolve_name(catalog.LANGUAGE.model_settings))
        return "\n\n".join(_table(folded, cls, {}) for cls in tables)
    if folded in catalog.LANGUAGE_TASKS:
        return _table("task", catalog.task_settings(folded, catalog.LANGUAGE), {"name": folded})
    if name.startswith(catalog.VERIFIERS):
        return _table("task", catalog.task_settings(name, catalog.LANGUAGE), {"name": name})
    if robot := robots.get(folded) or robots.get(f"gym:{folded}"):
        return _robot(robot)
    if name.startswith(CONTROL_PREFIXES) or Reference.parse(name):
        return _task(name)
    if loading.is_recipe(name):
        return _recipe(validate(loading.override(loading.read(name), {})))
    match = nearest(
        name, [*catalog.METHODS, *TABLES, *loading.shipped(), *catalog.STOCK_ROBOTS, *catalog.LANGUAGE_TASKS]
    )
    hint = f'Did you mean "{match}"?' if match else "`covey list` names them."
    raise UsageError(f'"{name}" is not a method, task, recipe or table. {hint}')


def method_defaults(name: str) -> dict[str, Any]:
    """Return the defaults that a method computes, which its fields do not show."""
    method = catalog.method_class(name)
    return {**method.completed({"name": name}, {}), **dict.fromkeys(automatic(method, {}), AUTO)}


def _method(name: str) -> str:
    method, field = catalog.method_class(name), catalog.method_field(name)
    table = method_defaults(name)
    rows = setting_rows("method.", method, table)
    model = setting_rows("model.", resolve_name(field.model_settings), method.suited_model(table))
    return f"{summary(method)}\n\n{_columns(rows + model)}"


def _task(name: str) -> str:
    form = name
    if name not in catalog.TASK_FORMS:
        catalog.task_class(catalog.CONTROL).check(EnvironmentSettings(name=name))
        prefix = next((one for one in CONTROL_PREFIXES if name.startswith(one)), "")
        if Reference.parse_task(name):
            form = f"{prefix}file.py:Name"
        else:
            form = next(one for one in catalog.TASK_FORMS if one.startswith(prefix))
    return f"{catalog.TASK_FORMS[form]}\n\n{_columns(setting_rows('task.', TABLES['task'], {'name': name}))}"


def _table(name: str, cls: type[Settings], values: Mapping[str, Any]) -> str:
    return f"{summary(cls)}\n\n{_columns(setting_rows(f'{name}.', cls, values))}"


def _recipe(recipe: Recipe) -> str:
    rows = [(f"seed = {recipe.seed}", Recipe.meaning("seed"))]
    auto = dict.fromkeys(recipe.method.probed, AUTO)
    for name in TABLES:
        table = getattr(recipe, name)
        rows += setting_rows(f"{name}.", type(table), dict(table) | (auto if name == "method" else {}))
    return _columns(rows)


def _robot(name: str) -> str:
    fields = dataclasses.fields(resolve_name(catalog.STOCK_ROBOTS[name]))
    arguments = "\n".join(f"  task.args.{field.name} = {spell(field.default)}" for field in fields)
    table = _columns(setting_rows("task.", TABLES["task"], {"name": f"gym:{name}"}))
    return f"{table}\n\nThese arguments mean what they do in Gymnasium, and keep the tuned path:\n{arguments}"


def setting_rows(
    prefix: str, cls: type[Settings], values: Mapping[str, Any], only: Container[str] | None = None
) -> list[tuple[str, str]]:
    rows, parts = [], []
    for key, field in cls.model_fields.items():
        if isinstance(part := values.get(key), MethodSettings):
            inner = setting_rows(f"{prefix}{key}.", type(part), dict(part), part.model_fields_set)
            parts += [(inner[0][0], cls.meaning(key)), *inner[1:]]
        elif only is None or key in only:
            required = field.is_required() and key not in values
            value = "(required)" if required else f"= {spell(values.get(key, field.default))}"
            rows.append((f"{prefix}{key} {value}", cls.meaning(key)))
    return rows + parts


def _columns(rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    width = min(max(len(left) for left, _ in rows), _WIDTH // 2) + 4
    return "\n".join(
        textwrap.fill(
            right,
            _WIDTH,
            initial_indent=f"  {left}  ".ljust(width),
            subsequent_indent=" " * width,
            break_long_words=False,
        )
        for left, right in rows
    )


def summary(cls: type) -> str:
    return inspect.cleandoc(cls.__doc__ or "").partition("\n\nArgs:")[0]


def _first_comment(text: str) -> str:
    return text.partition("\n")[0].lstrip("# ")
