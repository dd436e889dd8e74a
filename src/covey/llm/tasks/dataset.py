"""The user's own rows, graded against an answer column or by reward functions written for TRL."""

import asyncio
import random
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cache, partial
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from covey.errors import UsageError, suggest
from covey.llm.graders import exact, maths
from covey.llm.graders.answer_column import AnswerColumn
from covey.llm.tasks import conversations, data_files
from covey.llm.tasks.answer_key import BUILT_IN, AnswerKey
from covey.llm.tasks.conversations import LAST_REPLY, PREFILL, LastReply
from covey.llm.tasks.fields import COLUMNS, Fields
from covey.llm.tasks.functions import SUPPLIED, RewardFunction, Rewards
from covey.llm.tasks.messages import CONTINUE
from covey.llm.tasks.protocol import (
    Conversation,
    GroupParts,
    LanguageTaskSettings,
    LaterParts,
    Problem,
    Problems,
    Prompt,
    Reply,
    Reward,
    TaskSource,
    ToolPrompt,
    TrainerState,
)
from covey.llm.tasks.seeding import seeded_start
from covey.llm.tasks.splits import Rows, divide
from covey.llm.tasks.twins import Wording
from covey.recipe.settings import Real
from covey.reference import Reference

WHERE_ANSWERS_ARE = (
    "Set task.answer to the column that holds the answers, or task.prompt to one of conversations that end "
    "with the assistant's reply."
)


class Dataset(LanguageTaskSettings):
    """Your own prompts, from a file or the hub, with answers or a reward function."""

    train: str = Field(min_length=1)
    """The training rows: a JSONL, CSV, Excel or Parquet file, or a hub data set as NAME[:CONFIG][@SPLIT].
    From Python, also a list of dicts or a datasets.Dataset.
    """
    test: str | None = Field(None, min_length=1)
    """The rows to evaluate on, named in the same way. Unset: a tenth of task.train is held out."""
    prompt: str = "prompt"
    """The column of prompts: text, or lists of chat messages. A last one from the assistant is the answer."""
    answer: str = "answer"
    """The column of right answers. A reward function can do without one."""
    reward: str | tuple[str, ...] = "exact"
    """How to grade: "exact", "math", "f1", a TRL reward function as "file.py:function", or a list to add."""
    reward_weights: tuple[Real, ...] | None = None
    """A factor for each of task.reward. A reward whose weight is 0 is only logged. Unset: all are 1."""
    prefill: bool | None = None
    """Whether a prompt's last message from the assistant is the beginning of the reply, and not the answer.
    Unset: only where the rows show that.
    """

    @field_validator("reward_weights", mode="before")
    @classmethod
    def _several(cls, weights: object) -> object:
        if isinstance(weights, str):
            return weights.split(",")
        return [weights] if isinstance(weights, int | float) else weights

    @model_validator(mode="after")
    def _a_weight_for_each(self) -> Self:
        weights, count = self.reward_weights, len(_listed(self.reward))
        if weights is not None and (len(weights) != count or not any(weights)):
            raise ValueError(
                f"task.reward_weights needs a number for each of task.reward ({count}), and not only 0."
            )
        return self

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
        train, test = self._read(others)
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
            padded=any(table.padded for table in tables),
        )
        for label, row in problems.listed() if fields.columns else ():
            fields.arguments(row, label)
        has_replies = any(self.answer in row or LAST_REPLY in row for _, row in train.rows)
        demonstrate = partial(self._demonstrate, fields, key, _held_out_test(problems, self.prompt))
        return TaskSource(
            problems,
            partial(self._play, fields, key),
            files=[
                *(file for table in tables for file in table.files),
                *(file for one in functions.values() for file in one.files),
            ],
            packages=maths.PACKAGES if "math" in built_in else (),
            grade_group=partial(self._grade_group, functions, columns) if functions else None,
            graded_by_exact=bool(built_in),
            demonstrate=demonstrate if has_replies else None,
            # What follows a right answer may be the beginning of a stop string.
            hopeless=self._hopeless if built_in == ["exact"] and not (functions or self.stop) else None,
        )

    def problems(self) -> Problems:
        """Return the problems without importing the reward's file."""
        train, test = self._read()
        return divide(train.rows, test.rows if test else None, self.prompt, self.answer)

    @property
    def _built_in(self) -> list[str]:
        return [form.lower() for form in _listed(self.reward) if form.lower() in BUILT_IN]

    def _read(self, others: Sequence[str] = ()) -> tuple[data_files.Table, data_files.Table | None]:
        """Return the tables of task.train and task.test. `others` are further columns to look for."""
        sources = {"train": self.train} | ({"test": self.test} if self.test else {})
        tables = [
            data_files.read(x, split, [self.prompt, self.answer], others) for split, x in sources.items()
        ]
        tables = [conversations.with_plain_messages(table, self.prompt) for table in tables]
        columns, prefill = (self.prompt, self.answer, bool(self._built_in)), self.prefill
        if prefill is None and conversations.all_begin_alike(tables[0], *columns):
            prefill = True
        train, *test = (conversations.separated(x, *columns, prefill, bool(self.tools)) for x in tables)
        return train, next(iter(test), None)

    def _play(self, fields: Fields, key: AnswerKey, row: Any) -> Generator[Any, Reply, Reward]:
        prompt, last = fields.prompt(self._prompt_of(row), row), row.get(LAST_REPLY)
        arguments = prompt.arguments if isinstance(prompt, Conversation) else {}
        if PREFILL in row and not isinstance(prompt, str):
            prompt = Conversation(prompt, arguments | {CONTINUE: True})
        if not (getattr(last, "calls", ()) and row.get(self.answer) == conversations.spelled(last.calls)):
            reply = yield prompt
            return self._weighted(key.grade(row.get(self.answer), reply), reply)
        # The row's answer is a call, so the model's calls are graded and not run.
        reply = yield ToolPrompt(prompt, arguments.get("tools", ()))
        reply.answer = conversations.spelled(reply.calls) if reply.calls else ""
        right = reply.answer == row[self.answer]
        reply.note(exact=right, format=bool(reply.calls))
        return self._weighted(dict.fromkeys(self._built_in, float(right)), reply)

    def _prompt_of(self, row: Any) -> Prompt:
        prompt: Prompt = row[self.prompt]
        return (
            [*row[self.prompt], {"role": "assistant", "content": row[PREFILL]}] if PREFILL in row else prompt
        )

    def _weighted(self, parts: Mapping[str, float | None], reply: Reply) -> Mapping[str, float | None]:
        """Apply task.reward_weights, and note each reward as it was."""
        if self.reward_weights is None:
            return parts
        weights = dict(zip(map(_part_name, _listed(self.reward)), self.reward_weights, strict=True))
        reply.note(**{f"metrics/{name}": x for name, x in parts.items()})
        return {name: None if x is None else weights[name] * x for name, x in parts.items() if weights[name]}

    def _hopeless(self, row: Any, start: str) -> bool:
        return exact.rules_out(row[self.answer], start)

    def _demonstrate(
        self, fields: Fields, key: AnswerKey, is_held_out: Callable[[Prompt], bool], row: Any
    ) -> list[str]:
        last, prompt = row.get(LAST_REPLY), row[self.prompt]
        calls = fields.calls(last.calls) if last is not None else ()
        if not (calls or (last_text := key.right_reply(row.get(self.answer), last)).strip()):
            raise UsageError("Its answer is empty or is not text. Write the answer, or delete the row.")
        # An earlier turn of a conversation may be the whole of a held-out row.
        places = last.earlier if last is not None else ()
        earlier = tuple(place - (PREFILL in row) for place in places if not is_held_out(prompt[:place]))
        return [LastReply(last if calls else last_text, earlier, calls)]

    def _grade_group(
        self,
        functions: dict[str, RewardFunction],
        columns: dict[str, None],
        row: Any,
        replies: Sequence[Reply],
        state: TrainerState,
    ) -> GroupParts | LaterParts:
        cells = {name: cell for name, cell in (columns | row).items() if name not in (LAST_REPLY, PREFILL)}
        given = {
            name: function(self._prompt_of(row), replies, cells, state)
            for name, function in functions.items()
        }
        later = {
            name: partial(seeded_start, str(random.random()), x) for name, x in given.items() if callable(x)
        }
        rewards: dict[str, Rewards] = {name: [] if callable(x) else x for name, x in given.items()}

        def parts() -> GroupParts:
            each = ({name: own[index] for name, own in rewards.items()} for index in range(len(replies)))
            return [*map(self._weighted, each, replies)]

        async def awaited() -> GroupParts:
            rewards.update(zip(later, await asyncio.gather(*(x() for x in later.values())), strict=True))
            return parts()

        return awaited if later else parts()


def _held_out_test(rows: Rows, column: str) -> Callable[[Prompt], bool]:
    """Return a function that says whether a prompt is that of a held-out row, or a twin of one."""
    questions = cache(lambda: {Wording.of_prompt(row.data[column]).question for row in rows.test})
    return lambda prompt: Wording.of_prompt(prompt).question in questions()


def _listed(reward: str | tuple[str, ...]) -> tuple[str, ...]:
    return (reward,) if isinstance(reward, str) else reward


def _part_name(form: str) -> str:
    return reference.name if (reference := Reference.parse(form)) else form.lower()
