"""The user's own rows, graded against an answer column or by reward functions written for TRL."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import Field, field_validator

from covey.errors import UsageError, suggest
from covey.llm.graders import exact, maths
from covey.llm.graders.answer_column import AnswerColumn
from covey.llm.tasks import data_files
from covey.llm.tasks.answers import answer_in
from covey.llm.tasks.fields import COLUMNS, Fields
from covey.llm.tasks.functions import SUPPLIED, RewardFunction
from covey.llm.tasks.protocol import LanguageTaskSettings, Play, Problems, Reply, TaskSource
from covey.llm.tasks.splits import divide
from covey.reference import Reference

_BUILT_IN = ("exact", "math")
_JSON = (".json", ".jsonl", ".ndjson")


class Dataset(LanguageTaskSettings):
    """Your own prompts, from a file or the hub, with answers or a reward function."""

    train: str = Field(min_length=1)
    """The training rows: a JSONL, CSV, Excel or Parquet file, or a hub data set as NAME[:CONFIG][@SPLIT]."""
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
            if form.lower() not in _BUILT_IN and not Reference.parse(form):
                known = [f"{form}:function"] if form.endswith(".py") else [*_BUILT_IN, "file.py:function"]
                raise ValueError(f'task.reward = "{form}" is not a reward. {suggest(form, known)}')
        if not forms or len(set(map(_part_name, forms))) < len(forms):
            raise ValueError("task.reward needs one or more rewards, each with a name of its own.")
        return reward

    def open(self) -> TaskSource:
        forms = _listed(self.reward)
        built_in = [form.lower() for form in forms if form.lower() in _BUILT_IN]
        functions = {
            reference.name: RewardFunction(reference)
            for reference in map(Reference.parse, forms)
            if reference
        }
        asked = [name for function in functions.values() for name in function.named]
        names, others = [self.prompt, self.answer], [name for name in asked if name not in SUPPLIED]
        train = data_files.read(self.train, "train", names, others)
        test = data_files.read(self.test, "test", names, others) if self.test else None
        tables = [train, test] if test else [train]
        for table in tables:
            table.require(self.prompt, "Set task.prompt to the one that holds the prompts.")
            if built_in or self.answer != "answer":
                table.require(self.answer, "Set task.answer to the one that holds the answers.")
            for function in functions.values():
                function.check(table)
        problems = divide(train.rows, test.rows if test else None, self.prompt, self.answer)
        for label, row in problems.listed():
            cell = row.get(self.answer)
            # A reward function may expect null, as TRL's do for the rows that they do not grade.
            needed = built_in or (self.answer in asked and isinstance(cell, str))
            if needed and not exact.answer_text(cell):
                fault = "is not text or a number" if isinstance(cell, list | dict) else "is empty"
                raise UsageError(f'In {label}, "{self.answer}" {fault}. Write the answer, or delete the row.')
        answers = AnswerColumn.of((row[self.prompt], row.get(self.answer)) for _, row in problems.listed())
        if "math" in built_in:
            cells = ((label, exact.answer_text(row[self.answer])) for label, row in problems.listed())
            maths.check((label, answers.numbers.get(cell) or maths.gold(cell)) for label, cell in cells)
        columns = dict.fromkeys(column for table in tables for column in table.columns)
        fields = Fields(
            [name for name in COLUMNS if name in columns and name not in (self.prompt, self.answer)],
            graded=asked,
            padded=not all(table.name.lower().endswith(_JSON) for table in tables),
        )
        for label, row in problems.listed() if fields.columns else ():
            fields.arguments(row, label)
        return TaskSource(
            problems,
            partial(self._play, built_in, fields, answers),
            files=[
                *(file for table in tables for file in table.files),
                *(one.file for one in functions.values()),
            ],
            packages=maths.PACKAGES if "math" in built_in else (),
            grade_group=partial(self._grade_group, functions, columns) if functions else None,
        )

    def problems(self) -> Problems:
        """Return the problems without importing the reward's file."""
        names = [self.prompt, self.answer]
        test = data_files.read(self.test, "test", names).rows if self.test else None
        return divide(data_files.read(self.train, "train", names).rows, test, self.prompt, self.answer)

    def _play(self, built_in: list[str], fields: Fields, answers: AnswerColumn, row: Any) -> Play:
        answer = row.get(self.answer)
        reply = yield fields.prompt(row[self.prompt], row)
        text = answer_in(reply, None)
        right = {"exact": exact.matches(answer, text, answers)}
        if "math" in built_in:
            given = maths.marked(text)
            right["math"] = maths.matches(exact.answer_text(answer), given, answers)
            reply.note(exact=right["math"], format=given is not None)
        else:
            reply.note(format=bool(reply.strip()) and not reply.truncated)
            reply.note(exact=right["exact"] if exact.answer_text(answer) else None)
        return {name: float(right[name]) for name in built_in}

    def _grade_group(
        self,
        functions: dict[str, RewardFunction],
        columns: dict[str, None],
        row: Any,
        replies: Sequence[Reply],
    ) -> list[dict[str, float | None]]:
        rewards = [function(row[self.prompt], replies, columns | row) for function in functions.values()]
        return [dict(zip(functions, parts, strict=True)) for parts in zip(*rewards, strict=True)]


def _listed(reward: str | tuple[str, ...]) -> tuple[str, ...]:
    return (reward,) if isinstance(reward, str) else reward


def _part_name(form: str) -> str:
    return reference.name if (reference := Reference.parse(form)) else form.lower()
