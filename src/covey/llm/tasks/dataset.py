"""The user's own rows, graded against an answer column or by reward functions written for TRL."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from pydantic import Field, field_validator

from covey.errors import UsageError, suggest
from covey.llm.graders import exact, maths
from covey.llm.graders.answer_column import AnswerColumn
from covey.llm.tasks import conversations, data_files
from covey.llm.tasks.answer_key import BUILT_IN, AnswerKey
from covey.llm.tasks.conversations import LAST_REPLY, LastReply
from covey.llm.tasks.fields import COLUMNS, Fields
from covey.llm.tasks.functions import SUPPLIED, RewardFunction
from covey.llm.tasks.protocol import LanguageTaskSettings, Play, Problem, Problems, Prompt, Reply, TaskSource
from covey.llm.tasks.splits import Rows, divide
from covey.llm.tasks.twins import Wording
from covey.reference import Reference

WHERE_ANSWERS_ARE = (
    "Set task.answer to the column that holds the answers, or task.prompt to one of conversations that end "
    "with the assistant's reply."
)
_JSON = (".json", ".jsonl", ".ndjson")


class Dataset(LanguageTaskSettings):
    """Your own prompts, from a file or the hub, with answers or a reward function."""

    train: str = Field(min_length=1)
    """The training rows: a JSONL, CSV, Excel or Parquet file, or a hub data set as NAME[:CONFIG][@SPLIT]."""
    test: str | None = Field(None, min_length=1)
    """The rows to evaluate on, named in the same way. Unset: a tenth of task.train is held out."""
    prompt: str = "prompt"
    """The column of prompts: text, or lists of chat messages. A last one from the assistant is the answer."""
    answer: str = "answer"
    """The column of right answers. A reward function can do without one."""
    reward: str | tuple[str, ...] = "exact"
    """How to grade: "exact", "math", "f1", a TRL reward function as "file.py:function", or a list to add."""

    @field_validator("reward")
    @classmethod
    def _known(cls, reward: str | tuple[str, ...]) -> str | tuple[str, ...]:
        forms = _listed(reward)
        for form in forms:
            if form.lower() not in BUILT_IN and not Reference.parse(form):
                known = [f"{form}:function"] if form.endswith(".py") else [*BUILT_IN, "file.py:function"]
                raise ValueError(f'task.reward = "{form}" is not a reward. {suggest(form, known)}')
        if not forms or len(set(map(_part_name, forms))) < len(forms):
            raise ValueError("task.reward needs one or more rewards, each with a name of its own.")
        return reward

    def open(self) -> TaskSource:
        forms, built_in = _listed(self.reward), self._built_in
        functions = {
            reference.name: RewardFunction(reference)
            for reference in map(Reference.parse, forms)
            if reference
        }
        asked = [name for function in functions.values() for name in function.named]
        others = [name for name in asked if name not in SUPPLIED]
        train = self._read(self.train, "train", others)
        test = self._read(self.test, "test", others) if self.test else None
        tables = [train, test] if test else [train]
        for table in tables:
            table.require(self.prompt, "Set task.prompt to the one that holds the prompts.")
            if built_in or self.answer != "answer":
                table.require(self.answer, WHERE_ANSWERS_ARE)
            for function in functions.values():
                function.check(table)
        problems = divide(train.rows, test.rows if test else None, self.prompt, self.answer)
        answers = AnswerColumn.of((row[self.prompt], row.get(self.answer)) for _, row in problems.listed())
        key = AnswerKey(built_in, answers, self.choices)
        for label, row in problems.listed():
            cell = row.get(self.answer)
            # A reward function may expect null, as TRL's do for the rows that they do not grade.
            needed = built_in or (self.answer in asked and isinstance(cell, str))
            if needed and not key.answers(cell):
                fault = "is not text or a number" if cell and isinstance(cell, list | dict) else "is empty"
                what = "the assistant's reply" if LAST_REPLY in row else f'"{self.answer}"'
                raise UsageError(f"In {label}, {what} {fault}. Write the answer, or delete the row.")
        if "math" in built_in:
            cells = ((label, exact.answer_text(row[self.answer])) for label, row in problems.listed())
            maths.check((label, answers.numbers.get(cell) or maths.gold(cell)) for label, cell in cells)
        key.check_choices(Problem(label, row.get(self.answer)) for label, row in problems.listed())
        columns = dict.fromkeys(column for table in tables for column in table.columns)
        fields = Fields(
            [name for name in COLUMNS if name in columns and name not in (self.prompt, self.answer)],
            graded=asked,
            padded=not all(table.name.lower().endswith(_JSON) for table in tables),
        )
        for label, row in problems.listed() if fields.columns else ():
            fields.arguments(row, label)
        has_replies = any(self.answer in row or LAST_REPLY in row for _, row in train.rows)
        demonstrate = partial(self._demonstrate, key, _held_out_test(problems, self.prompt))
        return TaskSource(
            problems,
            partial(self._play, fields, key),
            files=[
                *(file for table in tables for file in table.files),
                *(one.file for one in functions.values()),
            ],
            packages=maths.PACKAGES if "math" in built_in else (),
            grade_group=partial(self._grade_group, functions, columns) if functions else None,
            demonstrate=demonstrate if has_replies else None,
            # What follows a right answer may be the beginning of a stop string.
            hopeless=self._hopeless if built_in == ["exact"] and not (functions or self.stop) else None,
        )

    def problems(self) -> Problems:
        """Return the problems without importing the reward's file."""
        test = self._read(self.test, "test").rows if self.test else None
        return divide(self._read(self.train, "train").rows, test, self.prompt, self.answer)

    @property
    def _built_in(self) -> list[str]:
        return [form.lower() for form in _listed(self.reward) if form.lower() in BUILT_IN]

    def _read(self, source: str, split: str, others: Sequence[str] = ()) -> data_files.Table:
        table = data_files.read(source, split, [self.prompt, self.answer], others)
        return conversations.separated(table, self.prompt, self.answer, needs_answers=bool(self._built_in))

    def _play(self, fields: Fields, key: AnswerKey, row: Any) -> Play:
        reply = yield fields.prompt(row[self.prompt], row)
        return key.grade(row.get(self.answer), reply)

    def _hopeless(self, row: Any, start: str) -> bool:
        return exact.rules_out(row[self.answer], start)

    def _demonstrate(self, key: AnswerKey, is_held_out: Callable[[Prompt], bool], row: Any) -> list[str]:
        last, prompt = row.get(LAST_REPLY), row[self.prompt]
        if last is not None and last.calls_tools:
            raise UsageError(
                "One of the assistant's messages calls a tool, and sft trains only on text. Write the call "
                'in its "content", as the model should write it.'
            )
        if not (reply := key.right_reply(row.get(self.answer), last)).strip():
            raise UsageError("Its answer is empty or is not text. Write the answer, or delete the row.")
        # An earlier turn of a conversation may be the whole of a held-out row.
        earlier = tuple(place for place in (last.earlier if last else ()) if not is_held_out(prompt[:place]))
        return [LastReply(reply, earlier)]

    def _grade_group(
        self,
        functions: dict[str, RewardFunction],
        columns: dict[str, None],
        row: Any,
        replies: Sequence[Reply],
    ) -> list[dict[str, float | None]]:
        cells = {name: cell for name, cell in (columns | row).items() if name != LAST_REPLY}
        rewards = [function(row[self.prompt], replies, cells) for function in functions.values()]
        return [dict(zip(functions, parts, strict=True)) for parts in zip(*rewards, strict=True)]


def _held_out_test(rows: Rows, column: str) -> Callable[[Prompt], bool]:
    """Return a function that says whether a prompt is that of a held-out row, or a twin of one."""
    questions = cache(lambda: {Wording.of_prompt(row.data[column]).question for row in rows.test})
    return lambda prompt: Wording.of_prompt(prompt).question in questions()


def _listed(reward: str | tuple[str, ...]) -> tuple[str, ...]:
    return (reward,) if isinstance(reward, str) else reward


def _part_name(form: str) -> str:
    return reference.name if (reference := Reference.parse(form)) else form.lower()
