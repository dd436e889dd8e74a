"""Reads recipes from files, shipped names and dicts, and applies overrides to them."""

import datetime
import itertools
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from covey import catalog
from covey.errors import UsageError, nearest
from covey.objects import held
from covey.recipe import limits
from covey.recipe.naming import with_names
from covey.recipe.settings import AUTO, SPACINGS, TABLES
from covey.reference import CONTROL_PREFIXES, Reference, file_of

Tables = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any]

PARTS = ("learner", "strategy")  # the methods inside a hybrid
METHOD_KEYS = ("method.name", *(f"method.{part}.name" for part in PARTS))
_WRAPPER_KEYS = ("task.wrappers", "task.wrappers.name")  # a wrapper is a name, or a table that has one
CODE_KEYS = (
    "task.name",
    "task.reward",
    "task.tools",
    *_WRAPPER_KEYS,
    *METHOD_KEYS,
    "model.network",
)  # may be `file.py:Name`
# The user's files, which a resume may find at a new path.
MOVABLE = (*CODE_KEYS, "task.train", "task.test", "model.template")
_SCHEDULES = ("lr_schedule", "sigma_schedule")


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("shipped").glob("*.toml"))}


def is_recipe(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` means a recipe rather than a run folder."""
    name = os.fspath(name)
    if os.path.exists(name):
        return not os.path.isdir(name)
    return name.lower() in shipped() or name.lower().endswith(".toml") or name.startswith(CONTROL_PREFIXES)


def is_source(word: str) -> bool:
    """Return whether a command-line word names a recipe or a run, rather than being an override."""
    return "=" not in word or os.path.exists(word)


def read(source: Source) -> Tables:
    """Return the tables of a dict, a TOML file or a shipped recipe, with their paths made absolute."""
    if isinstance(source, Mapping):
        return _normalized(with_names(source), Path.cwd(), "the settings")
    path, text = _find(os.fspath(source)), ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.MAX_CHARACTERS + 1)
        limits.check_text(text, str(path))
        return _normalized(tomllib.loads(text), path.absolute().parent, str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise limits.too_deep(f"A value in {path}") from None
    except ValueError as error:
        advice = 'Lines look like `name = "text"` or `lr = 0.01`, and comments start with #.'
        if "\xa0" in text:
            advice = "It holds no-break spaces, as text from a web page may. Type plain ones in their place."
        raise UsageError(f"{path} is not valid TOML: {error}. {advice}") from None


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Parse the `key=value` words of a command line into a dict of dotted keys."""
    overrides = {}
    for word in words:
        key, equals, text = word.partition("=")
        # A line break is a usual stop string, or the start of one.
        text = text.strip(" " if key.strip().lower() == "task.stop" else None)
        if not (equals and key.strip() and text):
            raise UsageError(f'"{word}" is not an override. Write key=value with no spaces, as in seed=1.')
        overrides[key.strip()] = _parse_value(text)
    return overrides


def override(tables: Tables, overrides: Mapping[str, Any]) -> Tables:
    """Return `tables` with `overrides` applied.

    Setting any budget key or naming another method replaces that whole table, and so does naming a task that
    has different settings. One spacing of evaluations replaces the others.
    Changing a key that selects the defaults of other keys drops their old values.
    """
    changes = read(overrides)
    merged = dict(tables)
    if "budget" in changes:
        merged.pop("budget", None)
    if SPACINGS & changes.get("eval", {}).keys():
        merged["eval"] = {key: x for key, x in merged.get("eval", {}).items() if key not in SPACINGS}
    old, new = method_name(tables), _name(changes, "method")
    if new not in ("", old) and not moved(old, new) and ("task" in tables or _name(tables, "method")):
        merged.pop("method", None)
    if "method" in merged and "method" in changes:
        merged["method"] = _without_outdated(old, merged["method"], changes["method"])
    if (new or old) in catalog.ONE_PART_HYBRIDS:
        merged, changes = _strategy_as_learner(merged), _strategy_as_learner(changes)
    for part in PARTS:
        old, new = (_name(side.get("method", {}), part) for side in (merged, changes))
        if old and new and old != new and not moved(old, new):
            merged["method"] = {key: x for key, x in merged["method"].items() if key not in (part, "search")}
        elif old and isinstance(given := changes.get("method", {}).get(part), dict):
            merged["method"] = merged["method"] | {
                part: _without_outdated(old, merged["method"][part], given)
            }
    old, new = _name(tables, "task"), _name(changes, "task")
    if old and new and old != new and {old, new} & catalog.LANGUAGE_TASKS.keys():
        merged.pop("task")
    return _merge(merged, changes)


def _without_outdated(name: str, table: Tables, changes: Tables) -> Tables:
    """Return a method's table without the keys that depended on a value that `changes` replaces."""
    if name not in catalog.METHODS:
        return table
    cls, outdated = catalog.method_class(name), set[str]()
    old, new = ({key: str(x).lower() for key, x in side.items()} for side in (table, changes))
    if cls.lr_follows_sigma and old.get("sigma") != AUTO == new.get("sigma"):
        outdated.add("lr")
    for key in cls.dependent_keys.keys() & new.keys():
        if new[key] != old.get(key, str(cls.model_fields[key].default).lower()):
            outdated.update(cls.dependent_keys[key])
    for chosen, other in itertools.permutations(cls.alternative_keys, 2):
        outdated.update(other if new.keys() & chosen else ())
    return {key: x for key, x in table.items() if key not in outdated}


def _strategy_as_learner(tables: Tables) -> Tables:
    """Rename method.strategy to method.learner, for a hybrid that has only one part."""
    method = dict(tables.get("method", {}))
    if "learner" in method or "strategy" not in method:
        return tables
    method["learner"] = method.pop("strategy")
    return tables | {"method": method}


def moved(old: Any, new: Any, or_copied: bool = False) -> bool:
    """Return whether the file of a path or `file.py:Name` is gone from `old`, and `new` names its new place.

    With `or_copied`, the old file may still exist.
    """
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):  # task.reward can be a list
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(a == b or moved(a, b, or_copied) for a, b in pairs)
    if isinstance(old, dict) and isinstance(new, dict):  # a wrapper
        return old.get("args") == new.get("args") and moved(old.get("name"), new.get("name"), or_copied)
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if not (old and new) or old.startswith("mjx:") != new.startswith("mjx:"):
        return False
    before, now = Reference.parse_task(old), Reference.parse_task(new)
    if held.label_of(old) == held.ROWS or (before and before.is_object):
        # A folder does not keep an object, so it may be given again, or as a file.
        return not before or bool(now and before.name in (now.name, "lambda"))
    file = file_of(old)
    same_name = Path(old).name == Path(new.removeprefix("mjx:")).name
    return os.path.isabs(file) and same_name and (or_copied or not os.path.exists(file))


def method_name(tables: Tables) -> str:
    """Return the name of the recipe's method, or else the one that its task and its settings imply."""
    guess = catalog.LANGUAGE if _name(tables, "model") else catalog.CONTROL
    field = catalog.task_field(_name(tables, "task")) or guess
    if name := _name(tables, "method"):
        return name
    if not isinstance(given := tables.get("method"), dict) or not given:
        return field.default_method
    default, unnamed = (catalog.method_class(x) for x in (field.default_method, field.unnamed_method))
    only_default = given.keys() & default.model_fields.keys() - unnamed.model_fields.keys()
    return field.default_method if only_default else field.unnamed_method


def method_names(tables: Tables) -> dict[str, str]:
    """Return the names that the recipe gives to its method and the method's parts, by dotted key."""
    names = _name(tables, "method"), *(_name(tables.get("method", {}), part) for part in PARTS)
    return {key: name for key, name in zip(METHOD_KEYS, names, strict=True) if name}


def _name(tables: Tables, table: str) -> str:
    settings = tables.get(table)
    name = str(settings.get("name", "")) if isinstance(settings, dict) else ""
    return name if Reference.parse(name) else name.lower()


def flatten(tables: Tables) -> dict[str, Any]:
    """Return the settings by their dotted keys. `task.args` stays one value."""
    flat: dict[str, Any] = {}
    for name, table in tables.items():
        flat |= {f"{name}.{key}": value for key, value in table.items()} if name in TABLES else {name: table}
    for part in PARTS:
        if isinstance(flat.get(name := f"method.{part}"), dict):
            flat |= {f"{name}.{key}": value for key, value in flat.pop(name).items()}
    return flat


def _find(name: str) -> Path:
    path, recipes = Path(name).expanduser(), shipped()
    if name.lower() in recipes and not os.path.isfile(path):
        return recipes[name.lower()]
    if os.path.isdir(path):
        raise UsageError(f"{name} is a folder, not a recipe. To continue a run, use `covey resume {name}`.")
    if os.path.exists(path):
        return path
    if ":" in name:
        hint = f"For a task, write task.name={name}."
    elif match := nearest(name, [*recipes, *map(str, Path().glob("*.toml"))]):
        hint = f'Did you mean "{match}"?'
    else:
        hint = "`covey list` names the shipped ones."
    raise UsageError(f'"{name}" is neither a file nor a shipped recipe. {hint}')


def _parse_value(text: str) -> Any:
    # As strings, Python's `False` and `.5` would reach an environment and silently mean something else.
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[+-]?(\.\d+|\d+\.)([eE][+-]?\d+)?", text):
        return float(text)
    if text[0] in "[{" or "\n" in text:  # only these values can contain keys
        limits.check_text(text, "an override")
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except RecursionError:
        raise limits.too_deep("A value in an override") from None
    except ValueError:
        if text[0] in "[{":
            raise UsageError(
                f'{text[:200]} is not a TOML value. Write lists as "[64, 64]" and tables as "{{a = 1}}", '
                "in quotes if they hold spaces."
            ) from None
        return text
    return text if isinstance(value, datetime.date | datetime.time) else value


def _normalized(raw: Mapping[str, Any], base: Path, what: str) -> Tables:
    """Return a copy with dotted keys nested, Covey's keys in lower case, and paths resolved against
    `base`.
    """
    limits.check_values(raw, what)
    tables: Tables = {}
    for keys, value in _leaves(raw, ()):
        if keys[0] in TABLES and len(keys) == 1 and value != {}:
            example = f'{keys[0]}.name = "{value}"' if keys[0] in ("task", "method") else None
            hint = f"Write {example}." if example else f"`covey show {keys[0]}` lists its keys."
            raise UsageError(f"{keys[0]} is a table of settings, not a value. {hint}")
        value = _anchored(".".join(map(str, keys)), value, base)
        table = tables
        for key in keys[:-1]:
            table = table.setdefault(key, {})
            if not isinstance(table, dict):
                raise UsageError(f"{'.'.join(keys)} cannot be set: {key} is a value, not a table.")
        if keys[-1] in table and value != {}:
            raise UsageError(f"{'.'.join(keys)} is set twice. Keep one.")
        table.setdefault(keys[-1], value)
    limits.check_values(tables, what)  # nesting the dotted keys may have made the tables deeper
    return tables


def _leaves(raw: Mapping[str, Any], above: tuple[str, ...]) -> Iterable[tuple[tuple[str, ...], Any]]:
    for key, value in raw.items():
        # The keys under task.args belong to the environment, so they are not split or lower-cased.
        keys = (*above, key) if len(above) >= 2 and not _nested(above) else (*above, *str(key).split("."))
        if len(keys) > limits.MAX_DEPTH:
            raise limits.too_deep(f"The key {'.'.join(map(str, keys[:4]))[:100]}...")
        keys = (*(part.lower() for part in keys[:2]), *keys[2:])
        if _nested(keys):
            keys = tuple(part.lower() for part in keys)
            # A bare string is stored as the table's shape or name, so that overrides can add keys to it.
            if isinstance(value, str) and keys[-1] in (*_SCHEDULES, *PARTS):
                keys = (*keys, "name" if keys[-1] in PARTS else "shape")
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, keys)
        else:
            yield keys, {} if isinstance(value, Mapping) else value


def _nested(keys: tuple[str, ...]) -> bool:
    """Return whether `keys` lead into one of Covey's own tables inside `method`."""
    return len(keys) >= 2 and keys[0] == "method" and keys[1] in (*_SCHEDULES, *PARTS, "search")


def _anchored(key: str, value: Any, base: Path) -> Any:
    if key == "task.tools" and isinstance(value, str):  # a.py:f,a.py:g on the command line
        return [
            _anchored("task.reward", x.strip(), base) for x in re.split(r"(?<=\w),(?=.+\.py:)", value) if x
        ]
    if key == "task.tools" and isinstance(value, list | tuple):
        return [_anchored("task.reward", one, base) for one in value]
    if key in ("task.reward", "task.wrappers") and isinstance(value, list | tuple):
        return [_anchored(key, one, base) for one in value]
    if key == "task.wrappers" and isinstance(value, Mapping):
        return {name: _anchored(f"{key}.{name}", x, base) for name, x in value.items()}
    if not (isinstance(value, str | os.PathLike) and value):
        return value
    if (text := os.fspath(value)).removeprefix("mjx:").startswith(held.PREFIX):
        return text
    if key in CODE_KEYS and (reference := Reference.parse_task(text)):
        return str(reference.at(_anchor(reference.file, base)))
    if key in ("model.init", "model.template") or (
        key in ("model.name", "task.train", "task.test") and not _on_hub(text, base)
    ):
        return _anchor(text, base)
    return text.lower() if key == "task.name" and text.lower() in catalog.LANGUAGE_TASKS else value


def _on_hub(name: str, base: Path) -> bool:
    """Return whether `name` is a model or data set on the Hugging Face hub, rather than a path."""
    looks_local = re.search(
        r"^[.~/]|/.*/|\.(jsonl?|ndjson|[ct]sv|txt|parquet|xls[xm]?|ods|gz)$", name.partition(":")[0], re.I
    )
    return not (looks_local or os.path.exists(base / name))


def _anchor(path: str, base: Path) -> str:
    return str((base / Path(path).expanduser()).resolve())


def _merge(tables: Tables, changes: Tables) -> Tables:
    merged = dict(tables)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and value and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged
