"""The user's own rows, graded against an answer column or by reward functions written for TRL."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from decimal import Decimal
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from covey import usercode
from covey.catalog import split_file_name
from covey.errors import UsageError, suggest
from covey.llm.tasks import exact, maths, tables
from covey.llm.tasks.answers import answer_in
from covey.llm.tasks.protocol import LanguageTaskSettings, Play, Reply, Source
from covey.llm.tasks.rows import divide

_BUILT_IN = ("exact", "math")
_SUPPLIED = ("prompts", "completions", "completion_ids")


class Dataset(LanguageTaskSettings):
    """Your own prompts, from a file or the hub, with answers or a reward function."""

    train: str = Field(min_length=1)
    """A JSONL, CSV or Parquet file, or a data set on the hub as NAME[:CONFIG][@SPLIT]."""
    test: str | None = Field(None, min_length=1)
    """The rows to evaluate on, named in the same way. Unset: a tenth of task.train is held out."""
    prompt: str = "prompt"
    """The column of prompts: text, or lists of chat messages."""
    answer: str = "answer"
    """The column of right answers. A reward function can do without one."""
    reward: str | tuple[str, ...] = "exact"
    """How to grade: "exact", "math", a TRL reward function as "file.py:function", or a list to add up."""

    @field_validator("reward")
    @classmethod
    def _known(cls, reward: str | tuple[str, ...]) -> str | tuple[str, ...]:
        forms = _listed(reward)
        for form in forms:
            if form.lower() not in _BUILT_IN and not split_file_name(form):
                known = [f"{form}:function"] if form.endswith(".py") else [*_BUILT_IN, "file.py:function"]
                raise ValueError(f'task.reward = "{form}" is not a reward. {suggest(form, known)}')
        if not forms or len(set(map(_part, forms))) < len(forms):
            raise ValueError("task.reward needs one or more rewards, each with a name of its own.")
        return reward

    def open(self) -> Source:
        forms = _listed(self.reward)
        built_in = [form.lower() for form in forms if form.lower() in _BUILT_IN]
        functions = {_part(form): _Function(*pair) for form in forms if (pair := split_file_name(form))}
        asked = [name for function in functions.values() for name in function.named]
        names = [*(name for name in asked if name not in _SUPPLIED), self.prompt, self.answer]
        train = tables.read(self.train, "train", names)
        test = tables.read(self.test, "test", names) if self.test else None
        both = [train, test] if test else [train]
        for table in both:
            table.require(self.prompt, "Set task.prompt to the one that holds the prompts.")
            if built_in or self.answer != "answer":
                table.require(self.answer, "Set task.answer to the one that holds the answers.")
            for function in functions.values():
                function.check(table)
        problems = divide(train.rows, test.rows if test else None, self.prompt)
        for label, row in problems.listed():
            cell = row.get(self.answer)
            # A function may expect null, as TRL's do for rows that are not theirs.
            needed = built_in or (self.answer in asked and isinstance(cell, str))
            if needed and not exact.answer_text(cell):
                fault = "is not text or a number" if isinstance(cell, list | dict) else "is empty"
                raise UsageError(f'In {label}, "{self.answer}" {fault}. Write the answer, or delete the row.')
        if "math" in built_in:
            maths.check(
                (label, maths.gold(exact.answer_text(row[self.answer]))) for label, row in problems.listed()
            )
        columns = dict.fromkeys(column for table in both for column in table.columns)
        return Source(
            problems,
            partial(self._play, built_in, functions, columns),
            files=[
                *(file for table in both for file in table.files),
                *(one.file for one in functions.values()),
            ],
            packages=maths.PACKAGES if "math" in built_in else (),
        )

    def _play(
        self, built_in: list[str], functions: dict[str, "_Function"], columns: dict[str, None], row: Any
    ) -> Play:
        prompt, answer = row[self.prompt], row.get(self.answer)
        reply = yield prompt
        said = answer_in(reply, None)
        right = {"exact": exact.matches(answer, said)}
        if "math" in built_in:
            given = maths.marked(said)
            right["math"] = maths.equal(maths.gold(exact.answer_text(answer)), given)
            reply.note(exact=right["math"], format=given is not None)
        else:
            reply.note(format=bool(reply.strip()) and not reply.truncated)
            if exact.answer_text(answer):
                reply.note(exact=right["exact"])
        parts = {name: function(prompt, reply, columns | row) for name, function in functions.items()}
        return {name: float(right[name]) for name in built_in} | parts


def _listed(reward: str | tuple[str, ...]) -> tuple[str, ...]:
    return (reward,) if isinstance(reward, str) else reward


def _part(form: str) -> str:
    return form.rpartition(":")[2] if split_file_name(form) else form.lower()


class _Function:
    """A reward function, called as TRL's GRPOTrainer calls it, with a batch of one."""

    def __init__(self, file: str, name: str) -> None:
        if not Path(file).is_file():
            raise UsageError(f"task.reward names {file}, which does not exist.")
        try:
            self._function = usercode.load(file, name)
        except (Exception, SystemExit) as error:
            raise UsageError(f"Cannot load task.reward: {usercode.describe(error)}") from None
        self.file, self._name = Path(file), f"{Path(file).name}:{name}"
        parameters = inspect.signature(self._function).parameters.values()
        if inspect.isclass(self._function) or any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise UsageError(f"{self._name} must be a function such as `def {name}(completions, **columns)`.")
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def check(self, table: tables.Table) -> None:
        for name, parameter in self.named.items():
            if parameter.default is parameter.empty and name not in _SUPPLIED:
                table.require(
                    name,
                    f"{self._name} asks for it. Name each parameter after a column or one of "
                    f"{', '.join(_SUPPLIED)}, or give it a default.",
                )

    def __call__(self, prompt: Any, reply: Reply, row: dict[str, Any]) -> float | None:
        completion = str(reply) if isinstance(prompt, str) else [{"role": "assistant", "content": str(reply)}]
        offered = row | dict(zip(_SUPPLIED, (prompt, completion, list(reply.token_ids)), strict=True))
        result = self._function(**{k: [v] for k, v in offered.items() if self._takes_any or k in self.named})
        if inspect.isawaitable(result):
            result = asyncio.run_coroutine_threadsafe(_awaited(result), _loop(os.getpid())).result()
        values = _unwrapped(result)
        if isinstance(values, list | tuple) and len(values) == 1:
            value = _unwrapped(values[0])
            if value is None or isinstance(value, Real | Decimal):
                return None if value is None else float(value)
        raise TypeError(
            f"{self._name} was given one completion, so it must return a list of one number or None, "
            f"but it returned {repr(result)[:200]}."
        )


def _unwrapped(value: Any) -> Any:
    """Python's own lists and numbers in place of NumPy's or torch's."""
    return value.tolist() if hasattr(value, "tolist") else value


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process, since an async client stays bound to the loop that it first ran on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
