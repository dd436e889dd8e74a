"""Completes a stored recipe with the settings that were added after its run began."""

from covey.recipe.loading import PARTS, Tables

# By method, the value with which a run goes on as it did before the setting existed. A stored recipe names
# every setting of its time, so one that is missing was added later.
_ADDED: dict[str, Tables] = {
    name: {"early_stop": False} for name in ("lora-es", "lowrank-es", "full-es", "quantized-es", "dapo")
} | {name: {"patience": 0} for name in ("pbt", "pbt-cso")}


def completed(tables: Tables) -> Tables:
    if str(tables.get("task", {}).get("name")).startswith("playground:"):
        tables = tables | {"task": {"randomize": False} | tables["task"]}
    return tables | {"method": _completed_method(tables["method"])} if "method" in tables else tables


def _completed_method(table: Tables) -> Tables:
    parts = {role: _completed_method(table[role]) for role in PARTS if isinstance(table.get(role), dict)}
    return _ADDED.get(str(table.get("name")), {}) | table | parts
