"""A method that is made of others, each with a table of its own in the recipe."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

from pydantic import field_serializer

from covey import catalog
from covey.errors import RunError, UsageError
from covey.recipe.loading import PARTS, Tables, method_names
from covey.recipe.settings import MethodSettings
from covey.recipe.user_method import blamed
from covey.recipe.validation import build, check_known, spell
from covey.reference import Reference


class Hybrid(MethodSettings):
    """A part's `model_fields_set` holds the settings that are in force, and only those are saved or shown."""

    updates_on_device: ClassVar[bool] = True

    @classmethod
    def suited_model(cls, completed: Tables) -> Tables:
        learner: MethodSettings = completed["learner"]
        return learner.model_defaults

    @field_serializer(*PARTS, check_fields=False)
    def _in_force(self, part: MethodSettings) -> Tables:
        return part.model_dump(include=part.model_fields_set, exclude_none=True)

    def reworded(self, message: str) -> str:
        """A part's messages name its settings as if it stood alone. Give them their place in this recipe."""
        homes = {key: f"{role}." for role, part in self if role in PARTS for key in part.model_fields_set}
        homes |= dict.fromkeys(getattr(self, "search", ()), "search.")
        homes |= dict.fromkeys(type(self).model_fields, "") | {"name": "learner."}
        return re.sub(r"method\.(\w+)", lambda x: f"method.{homes.get(x[1], '')}{x[1]}", message)

    @contextmanager
    def explained(self, tracing: bool = False) -> Iterator[None]:
        """Reword the errors. While `tracing`, any other is the fault of a learner of the user's own."""
        own = Reference.parse(dict(self)["learner"].name)
        try:
            with blamed(own.name) if own and tracing else nullcontext():
                yield
        except (UsageError, RunError) as error:
            raise type(error)(self.reworded(str(error))) from None


def part_class(table: Tables, role: str, default: str, fitting: Any, names: str) -> tuple[Any, Tables]:
    """The class of a part, if `fitting(class)`, and what the recipe says of it."""
    if not isinstance(given := table.get(role, {}), dict):
        raise UsageError(
            f'method.{role} = {spell(given)} is no table. Write method.{role}.name = "{default}".'
        )
    name = method_names({"method": given}).get("method.name", default)
    if name.endswith(".py"):
        raise UsageError(f'method.{role}.name = "{name}" needs the name of a class too, as in "{name}:Mine".')
    known = name in catalog.METHODS or Reference.parse(name)
    if not (known and fitting(cls := catalog.method_class(name))):
        raise UsageError(f'method.{role}.name = "{name}" cannot be part of {table["name"]}. Use {names}.')
    return cls, given | {"name": name}


def built(cls: Any, role: str, given: Tables, defaults: Tables, taken: Mapping[str, str]) -> Any:
    """A part. `taken` are its settings that the hybrid has no use for, each with the reason."""
    prefix = f"method.{role}."
    for key in sorted(given.keys() & taken.keys()):
        raise UsageError(f"{prefix}{key} would have no effect: {taken[key]}. Leave it out.")
    kept = [key for key in cls.model_fields if key not in taken]
    for key in sorted(given.keys() & set(kept)):
        if isinstance(given[key], list) and cls.model_fields[key].annotation is float:
            raise UsageError(
                f"{prefix}{key} should be one number. In PBT, a range goes in method.search.{key}."
            )
    named = {prefix + key: value for key, value in given.items()}
    check_known(named, [prefix + key for key in kept], {prefix[:-1]: given["name"]})
    try:
        part = build(cls, defaults | given, prefix)
    except UsageError as error:  # a check of several settings names them as if the part stood alone
        raise UsageError(re.sub(rf"method\.({'|'.join(kept)})\b", rf"{prefix}\1", str(error))) from None
    return cls.model_construct(set(kept), **dict(part))
