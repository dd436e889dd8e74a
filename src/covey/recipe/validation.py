"""Turns plain tables into a validated `Recipe`, or into one message that says what is wrong."""

import json
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, TypeVar

import tomli_w
from pydantic import ValidationError

from covey import catalog
from covey.errors import UsageError, nearest
from covey.recipe import limits
from covey.recipe.es import Schedule
from covey.recipe.loading import PARTS, Tables, flatten, method_name
from covey.recipe.settings import AUTO, SPACINGS, TABLES, MethodSettings, Recipe, Settings

S = TypeVar("S", bound=Settings)


def validate(tables: Tables) -> Recipe:
    method = method_name(tables)
    method_class = catalog.method_class(method)
    field, task = catalog.method_field(method), str(tables.get("task", {}).get("name", ""))
    if (needed := catalog.task_field(task) or field) != field:
        suitable = ", ".join(name for name in catalog.METHODS if catalog.method_field(name) == needed)
        raise UsageError(
            f'method.name = "{method}" is for {field.name} tasks, and {task} is a {needed.name} task. '
            f"Use one of: {suitable}."
        )
    classes: dict[str, type[Settings]] = TABLES | {
        "model": resolve_name(field.model_settings),
        "method": method_class,
    }
    if task:
        classes["task"] = catalog.task_settings(task, field)
    raw = {name: tables.get(name, {}) for name in TABLES}
    auto = automatic(method_class, raw["method"])
    written = method_class.implied(raw["method"], raw["compute"])
    given = {key: x for key, x in written.items() if key not in auto}
    raw["method"] = method_class.completed(given | {"name": method}, raw["model"])
    if not raw["model"].get("init"):
        raw["model"] = method_class.suited_model(raw["method"]) | raw["model"]

    # Unknown keys are reported first, because a misspelt key is the usual cause of a missing one.
    known = [
        *Recipe.model_fields,
        *(f"{name}.{key}" for name in TABLES for key in classes[name].model_fields),
    ]
    for part in PARTS:
        if isinstance(inner := raw["method"].get(part), Settings):  # the hybrid has already checked the table
            keys = {*inner.model_fields_set, *tables.get("method", {}).get(part, ())}
            known += [f"method.{part}.{key}" for key in sorted(keys)]
    check_known(flatten(tables), known, {"method": method, "task": task, "model": f"a {field.name} model"})
    defaults = build(method_class, raw["method"], "method.").run_defaults()
    defaults["eval"] |= {"every": 0} if SPACINGS & raw["eval"].keys() else {}
    raw |= {"budget": raw["budget"] or defaults["budget"], "eval": defaults["eval"] | raw["eval"]}
    built: dict[str, Any] = {name: build(classes[name], raw[name], f"{name}.") for name in TABLES}
    built["method"] = _probing(built["method"], auto, raw["model"])
    recipe = build(Recipe, tables | built, "")
    for key, value in flatten(recipe.tables()).items():
        if isinstance(value, dict):
            _check_storable(key, value)
    if len(to_toml(recipe)) > limits.MAX_CHARACTERS:  # the run could not read its recipe.toml back
        raise limits.too_large("the run's recipe.toml")
    return recipe


def automatic(cls: type[MethodSettings], table: Tables) -> list[str]:
    """Return which of sigma and lr are "auto". If only lr is given, sigma keeps its fixed default."""

    def is_auto(key: str, default: bool) -> bool:
        return str(table[key]).lower() == AUTO if key in table else default

    keys = []
    if cls.distributable and is_auto("sigma", default=cls.probes_by_default and is_auto("lr", default=True)):
        keys.append("sigma")
    if cls.lr_follows_sigma and is_auto("lr", default="sigma" in keys):
        keys.append("lr")
    return keys


def _probing(method: MethodSettings, auto: list[str], model: Tables) -> MethodSettings:
    if auto != ["lr"]:
        return method.probing(*auto)
    usual = method.completed({}, model).get("sigma", type(method).model_fields["sigma"].default)
    return method.model_copy(update={"sigma": usual}).probing("lr").at_sigma(dict(method)["sigma"])


def check_known(values: Tables, known: list[str], owners: dict[str, str]) -> None:
    """Refuse an unknown dotted key. `owners` names, for the message, what each table configures."""
    for key, value in values.items():
        if key not in known:
            raise UsageError(_unknown_key_message(key, value, known, owners))


def from_keywords(cls: type[S], values: Tables, owner: str = "", others: Sequence[str] = ()) -> S:
    """Build settings from a function's keyword arguments, with the same checks as for a recipe.

    `others` are the function's other parameters, which an error message may suggest.
    """
    for key in sorted(values.keys() - cls.model_fields.keys()):
        raise UsageError(_unknown_key_message(key, None, [*cls.model_fields, *others], {"": owner}))
    return build(cls, values, "")


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(recipe.tables())


def differences(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    """Return the keys on which two recipes differ, each with its old and new value."""
    # After a round trip through TOML, a tuple from Python equals the list that was saved for it.
    before, after = (flatten(tomllib.loads(to_toml(recipe))) for recipe in (old, new))
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return {key: (before.get(key), after.get(key)) for key in keys}


def spell(value: Any) -> str:
    """Format a value for a message, much as a recipe would write it."""
    if isinstance(value, Settings | dict):
        pairs = (value if isinstance(value, dict) else value.model_dump(exclude_defaults=True)).items()
        return f"{{{', '.join(f'{key} = {spell(entry)}' for key, entry in pairs)}}}"
    text = "unset" if value is None else json.dumps(value, default=str, ensure_ascii=False)
    if isinstance(value, float | tuple):
        text = text.replace("Infinity", "inf")
    return text if len(text) <= 200 else f"{text[:200]}..."


def build(cls: type[S], values: Tables, prefix: str) -> S:
    """Validate one table. The error message names the first bad key, with `prefix` before it."""
    values = {key: _with_default_schedule(cls, key, value) for key, value in values.items()}
    try:
        return cls.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        raise UsageError(reason)
    name = str(problem["loc"][0])
    inner = cls.model_fields[name].annotation
    if isinstance(inner, type) and issubclass(inner, Settings) and len(problem["loc"]) > 1:
        if problem["type"] == "extra_forbidden":
            keys = [f"{prefix}{name}.{key}" for key in inner.model_fields]
            raise UsageError(_unknown_key_message(f"{prefix}{name}.{problem['loc'][1]}", None, keys, {}))
        table = values[name]
        build(inner, {"shape": table} if isinstance(table, str) else table, f"{prefix}{name}.")
    if problem["type"] == "missing" and name != "name":
        raise UsageError(f"{prefix}{name} is required.{_help_line(cls, prefix, name)}")
    if problem["type"] == "missing":
        raise UsageError(f"{prefix}{name} is required, as in task.name=gym:Hopper-v5. See `covey list`.")
    if problem["type"] == "tuple_type":
        reason = "should be a list, such as [64, 64]" if name == "hidden" else "should be a list"
    reason = reason.removeprefix("Input ").partition(", unable to parse")[0]
    raise UsageError(f"{prefix}{name} = {spell(values[name])}: {reason}.{_help_line(cls, prefix, name)}")


def _with_default_schedule(cls: type[Settings], key: str, value: Any) -> Any:
    """Fill in a schedule that has no shape from the method's default schedule, if there is one."""
    default = cls.model_fields[key].default if key in cls.model_fields else None
    if isinstance(default, Schedule) and default.shape != "constant" and isinstance(value, dict):
        return value if "shape" in value else dict(default) | value
    return value


def _help_line(cls: type[Settings], prefix: str, name: str) -> str:
    with suppress(OSError, TypeError):  # a class that was defined at a prompt has no source to read
        if meaning := cls.meaning(name):
            return f"\n{prefix}{name}: {meaning}"
    return ""


def _unknown_key_message(key: str, value: Any, known: list[str], owners: dict[str, str]) -> str:
    table, _, leaf = key.rpartition(".")
    siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == table]
    elsewhere = [name for name in known if name.rpartition(".")[2] == leaf]
    if elsewhere and not isinstance(value, dict):
        hint = f"Did you mean {' or '.join(elsewhere)}?"
    elif match := nearest(leaf, siblings):
        hint = f"Did you mean {key.removesuffix(leaf)}{match}?"
    else:
        hint = f"Choose from: {', '.join(siblings)}."
    if table.startswith("method.") and not siblings:
        return f"{table} is not a setting of {owners.get('method')}. `covey show` lists a method's parts."
    return f"{key[:200]} is not a setting{f' of {owners[table]}' if owners.get(table) else ''}. {hint}"


def _check_storable(name: str, args: dict[str, Any]) -> None:
    for key, value in args.items():
        try:
            tomli_w.dumps({key: value})
        except (TypeError, AttributeError):
            raise UsageError(
                f"{name}.{key} cannot be saved in a recipe, which holds only numbers, strings, booleans, "
                "lists and tables. Build that value inside your own code."
            ) from None
