"""Turns the arguments of a sweep into a validated recipe for each run."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from covey.errors import UsageError
from covey.recipe import loading
from covey.recipe.settings import ComputeSettings, Recipe
from covey.recipe.validation import build, spell, validate
from covey.run.continuing import changeable
from covey.run.folder import read_recipe
from covey.system.files import Record

MAX_RUNS = 10_000
_NAME_LENGTH = 120
_PIECES = re.compile(r"""(?<![^,=\[{\s])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.S)  # a string, or a character


class Outline(Record):
    """The contents of sweep.json: what a later command must repeat to continue the sweep."""

    format: int = 1
    recipes: list[str]
    fixed: dict[str, str]
    varied: list[str]


class Plan(NamedTuple):
    outline: Outline
    runs: dict[str, Recipe]  # by folder
    given: dict[str, loading.Tables]  # for each run, the tables that the user gave


class Value(NamedTuple):
    """One value of a setting."""

    text: str  # as a command line spells it, for the run's folder
    parsed: Any


def plan(words: Sequence[str], zipped: bool) -> Plan:
    names = list(itertools.takewhile(loading.is_source, words))
    return planned(names, _axes(words[len(names) :]), zipped)


def planned(sources: Sequence[loading.Source], axes: Mapping[str, Sequence[Value]], zipped: bool) -> Plan:
    # The seed varies slowest, so that a sweep that is cut short has tried every setting.
    varied = sorted((key for key, values in axes.items() if len(values) > 1), key=lambda key: key != "seed")
    fixed = {key: values[0] for key, values in axes.items() if key not in varied}
    lengths = {key: len(axes[key]) for key in varied}
    if zipped and len({*lengths.values()}) > 1:
        counts = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        raise UsageError(f"--zip takes values in step, so each key needs as many as the others: {counts}.")
    count = max(len(sources), 1) * (
        max(lengths.values(), default=1) if zipped else math.prod(lengths.values())
    )
    if count > MAX_RUNS:
        runs_asked = f"{count:,}" if count < 10**15 else "far too many"
        raise UsageError(
            f"That is {runs_asked} runs, and a sweep takes up to {MAX_RUNS:,}. Use fewer values."
        )

    unnamed = [""] if len(sources) == 1 else [f"recipe-{number + 1}" for number in range(len(sources))]
    names = [
        other if isinstance(x, Mapping) else os.fspath(x) for x, other in zip(sources, unnamed, strict=True)
    ]
    stems = [Path(name).stem for name in names]
    stems = stems if len({*stems}) == len(stems) else names
    recipes = dict(zip(stems, map(read_recipe, sources), strict=True)) or {"": {}}
    columns = [axes[key] for key in varied]
    runs, givens, shared = {}, {}, _parsed(fixed)
    for values in zip(*columns, strict=True) if zipped and varied else itertools.product(*columns):
        chosen = dict(zip(varied, values, strict=True))
        spelt = [f"{key}={chosen[key].text}" for key in sorted(chosen, key=lambda key: key == "seed")]
        for stem, tables in recipes.items():
            settings = [stem, *spelt] if stem else spelt
            try:
                given = loading.override(tables, shared | _parsed(chosen))
                recipe = _checked(given)
            except UsageError as error:
                shown = " ".join(word[:200] for word in settings)
                raise UsageError(f"With {shown}: {error}" if settings else str(error)) from None
            if (folder := _folder(settings)) in runs:
                raise UsageError(f"The sweep has {' '.join(settings)} twice. Give each value once.")
            runs[folder], givens[folder] = recipe, given
    free = tuple({key for recipe in runs.values() for key in changeable(recipe)})
    kept = {key: spell(x) for key, x in shared.items() if not key.startswith(free)}
    return Plan(Outline(recipes=sorted(stems), fixed=kept, varied=sorted(varied)), runs, givens)


def split(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets, braces and strings."""
    values: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECES.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append([])
        else:
            values[-1].append(piece)
    return ["".join(value).strip() for value in values]


def _axes(words: Sequence[str]) -> dict[str, list[Value]]:
    axes: dict[str, list[Value]] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.strip() and all(values := split(text))):
            raise UsageError(
                f'"{word}" is not a setting to sweep. Name the recipes first, then write key=a,b,c with no '
                "spaces, as in seed=0,1,2."
            )
        # Below the first two levels a key may belong to an environment, so its case is kept.
        key = ".".join(
            part.lower() if level < 2 else part for level, part in enumerate(key.strip().split("."))
        )
        if key in axes:
            raise UsageError(f"{key} is given twice. Write its values once, as {key}=a,b,c.")
        axes[key] = [Value(x, loading.parse_overrides([f"{key}={x}"])[key]) for x in values]
    return axes


def _checked(tables: loading.Tables) -> Recipe:
    """Validate a run's recipe as a local one. On Ray each run has one worker, so any method is allowed."""
    compute = tables.get("compute", {})
    cluster = build(ComputeSettings, compute, "compute.")
    local = compute | {"ray": False} | ({"workers": cluster.worker_cores} if cluster.ray else {})
    return validate(tables | {"compute": local}).model_copy(update={"compute": cluster})


def _parsed(settings: Mapping[str, Value]) -> dict[str, Any]:
    return {key: value.parsed for key, value in settings.items()}


def _folder(settings: list[str]) -> str:
    """Name a run's folder from its own settings alone, so that values can be added to the sweep later."""
    exact = ",".join(word.removeprefix("method.") for word in settings) or "run"
    plain = re.sub(r"[^a-z0-9_.,=+-]+", "_", exact.lower()).lstrip(".-")[:_NAME_LENGTH]
    digest = hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:6]
    return plain if plain == exact else f"{plain}-{digest}"
