"""Python functions as tools: their schemas, and calls whose failures become text for the model."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import pydantic
from transformers.utils import get_json_schema

from covey import usercode
from covey.errors import UsageError
from covey.llm.tasks.protocol import Schema, ToolCall
from covey.reference import Reference

_LONGEST = 100_000  # characters of a result; tokenising takes hundreds of bytes for each
_REMEMBERED = 1024  # descriptions; a tool's type hints may depend on the problem

Tool = Callable[..., Any]


class MalformedCall(Exception):
    """The message tells the model what is wrong with its call."""


class _Description(NamedTuple):
    schema: Schema
    arguments: type[pydantic.BaseModel]


# A task may make its tools anew for each episode, as methods or closures, so the key is their source.
_descriptions: dict[tuple[object, ...], _Description] = {}


class Toolbox:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools: dict[str, tuple[Tool, _Description]] = {}
        for tool in tools:
            description = _described(tool)
            if tool.__name__ in self._tools:
                raise UsageError(f'Two tools are called "{tool.__name__}". Rename one.')
            self._tools[tool.__name__] = tool, description
        self.schemas = [description.schema for _, description in self._tools.values()]

    def call(self, call: ToolCall, offered: Sequence[Schema]) -> object:
        """Check a call, and return its result or an awaitable. Raise `MalformedCall` or the tool's error."""
        shown = (tool.get("function", tool).get("name") for tool in offered)
        if call.name not in (names := [name for name in shown if name in self._tools]):
            raise MalformedCall(f'there is no tool "{call.name[:100]}". The tools are: {", ".join(names)}.')
        tool, description = self._tools[call.name]
        try:
            values = description.arguments.model_validate(call.arguments)
        except pydantic.ValidationError as error:
            faults = [f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors()[:5]]
            raise MalformedCall(f"wrong arguments for {call.name}. {'. '.join(faults)[:500]}.") from None
        fields = type(values).model_fields
        return tool(**{str(fields[name].alias): getattr(values, name) for name in values.model_fields_set})


def load(names: Sequence[str]) -> list[Tool]:
    """Import the functions of task.tools."""
    references = [reference for name in names if (reference := Reference.parse(name))]
    for reference in references:
        reference.require("task.tools")
    try:
        return [reference.load() for reference in references]
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot load task.tools: {usercode.describe(error)}") from None


def as_text(result: object) -> str:
    """Return a tool's result as the model reads it: a string as it is, and anything else as JSON."""
    try:
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError):  # a key that JSON cannot have, or a cycle
        text = str(result)
    more = f"\n[{len(text) - _LONGEST:,} more characters]" if len(text) > _LONGEST else ""
    return text[:_LONGEST].encode(errors="replace").decode() + more


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _described(tool: Tool) -> _Description:
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        raise UsageError(f"A tool must be a function or a method, and {tool!r:.200} is neither.")
    key = (
        getattr(inspect.unwrap(tool), "__code__", tool),
        tool.__name__,
        tool.__doc__,
        str(inspect.signature(tool)),
    )
    if key not in _descriptions:
        if len(_descriptions) >= _REMEMBERED:
            _descriptions.clear()
        try:
            schema, hints = get_json_schema(tool), typing.get_type_hints(tool)
            # A parameter may have a name that pydantic keeps for itself, so the names are aliases.
            fields: dict[str, Any] = {
                f"field_{name}": (
                    hints[name],
                    pydantic.Field(... if x.default is x.empty else None, alias=name),
                )
                for name, x in inspect.signature(tool).parameters.items()
            }
            config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            _descriptions[key] = _Description(
                schema, pydantic.create_model("Call", __config__=config, **fields)
            )
        except Exception as error:
            raise UsageError(
                f"Cannot describe the tool {tool.__name__} to the model: {str(error)[:300].rstrip('.')}. "
                'Give each parameter a type hint, and list them all under "Args:" in the docstring.'
            ) from None
    return _descriptions[key]
