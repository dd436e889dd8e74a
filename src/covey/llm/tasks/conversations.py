"""Reads rows that hold the assistant's replies, as TRL's files for supervised training do."""

from dataclasses import replace
from typing import Any, Self, TypeGuard

from covey.llm.graders import exact
from covey.llm.graders.thinking import Marks
from covey.llm.tasks.data_files import Table
from covey.llm.tasks.protocol import Message, Problem
from covey.llm.tasks.splits import is_message

_MESSAGES, _COMPLETION = "messages", "completion"
# The key under which a row keeps its `LastReply`. A reward function is not given it.
LAST_REPLY = "covey.last_reply"


class LastReply(str):
    """The assistant's message that ends a conversation, whose other messages are the prompt.

    `earlier` holds the places of the prompt's messages to train on too. They are negative, and so stay
    right when a system message is put in front.
    """

    earlier: tuple[int, ...]
    calls_tools = False  # whether this message or one of those has `tool_calls`

    def __new__(cls, text: str, earlier: tuple[int, ...] = ()) -> Self:
        reply = super().__new__(cls, text)
        reply.earlier = earlier
        return reply


def separated(table: Table, prompt: str, answer: str, needs_answers: bool) -> Table:
    """Return the table with each conversation divided into a prompt, and a last reply that is its answer.

    `prompt` and `answer` name the columns. Where the default ones are missing, TRL's stand in for them.
    A completion becomes the answer only if the reward `needs_answers`.
    """
    has_messages = isinstance(table.rows[0].data.get(_MESSAGES), list)
    source = _MESSAGES if has_messages and prompt == "prompt" and prompt not in table.columns else prompt
    if source not in table.columns:
        return table
    completes = answer == "answer" and answer not in table.columns
    rows = []
    for label, row in table.rows:
        messages, completion = row.get(source), row.get(_COMPLETION) if completes else None
        added: dict[str, Any] = {} if source == prompt else {prompt: messages}
        if _ends_with_reply(messages):
            added = {prompt: messages[:-1], LAST_REPLY: _last_reply(messages, 0)}
        elif _ends_with_reply(completion):
            first = messages if isinstance(messages, list) else [{"role": "user", "content": messages}]
            if all(map(is_message, first)):
                whole = first + completion
                added = {LAST_REPLY: _last_reply(whole, len(first))}
                added[prompt] = whole[:-1] if len(completion) > 1 else messages
        elif text := exact.answer_text(completion):
            added[LAST_REPLY] = LastReply(completion if isinstance(completion, str) else text)
        if LAST_REPLY in added and row.get(answer) is None and (needs_answers or _ends_with_reply(messages)):
            added[answer] = Marks().answer(added[LAST_REPLY]).strip()
        rows.append(Problem(label, row | added if added else row))
    gained = [prompt, *([answer] if any(answer in row.data for row in rows) else [])]
    return replace(table, columns=list(dict.fromkeys([*table.columns, *gained])), rows=rows)


def _ends_with_reply(cell: Any) -> TypeGuard[list[Message]]:
    return (
        isinstance(cell, list)
        and bool(cell)
        and all(map(is_message, cell))
        and cell[-1]["role"] == "assistant"
    )


def _last_reply(messages: list[Message], start: int) -> LastReply:
    """Return the last message, with the places of the assistant's others from `start` on."""
    roles = [message["role"] for message in messages[:-1]]
    # A greeting before the user's first message answers no prompt.
    start = max(start, roles.index("user") if "user" in roles else len(roles))
    places = [place for place in range(start, len(roles)) if roles[place] == "assistant"]
    reply = LastReply(messages[-1]["content"], tuple(place - len(roles) for place in places))
    reply.calls_tools = any(messages[place].get("tool_calls") for place in [*places, -1])
    return reply
