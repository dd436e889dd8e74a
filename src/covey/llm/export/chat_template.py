"""Builds chat templates that give the same tokens as the run did, without needing Covey."""

import json
from typing import Any

from covey.errors import UsageError
from covey.llm.model.chat import Chat, as_messages

# Jinja drops the line break after a tag, so these lines add nothing to the text.
_SYSTEM = (
    "{%% if messages[0]['role'] != 'system' %%}"
    "{%% set messages = [{'role': 'system', 'content': %s}] + messages | list %%}{%% endif %%}\n"
)
# This sets a default that the caller can override. transformers passes `tools` and `documents` even when they
# are unset.
_ARGUMENT = (
    "{%% if %(key)s is not defined or %(key)s is none %%}{%% set %(key)s = %(value)s %%}{%% endif %%}\n"
)
_TOKEN_ARGUMENT = "{%% set %(key)s = %(value)s %%}\n"  # transformers always passes the special tokens
_RAW = (
    "{%% set text = messages | map(attribute='content') | join('\\n\\n') %%}\n"
    "{%% if bos_token and text.startswith(bos_token) %%}{{ text }}"
    "{%% else %%}{{ %s }}{{ %s }}{{ %s }}{%% endif %%}"
)
# A SentencePiece tokenizer starts a text with a space, but not after a special token that is in the text.
_RAW_TEXTS = ("text", "text if text.startswith(' ') else ' ' + text", "' ' + text")
_PROBES = ("Hello there", " Hello there")


def templates(chat: Chat, system: str | None) -> str | dict[str, str]:
    """Return a tokenizer's `chat_template`, with the run's system message and model.chat written into it."""
    opening = "" if system is None else _SYSTEM % _literal(system)
    if chat.raw:
        return opening + _raw(chat)
    for key, value in chat.arguments.items():
        line = _TOKEN_ARGUMENT if key in chat.tokenizer.special_tokens_map else _ARGUMENT
        opening += line % {"key": key, "value": _literal(value)} if key.isidentifier() else ""
    named = {name: opening + text for name, text in (chat.templates | {"default": chat.template}).items()}
    return named if len(named) > 1 else named["default"]


def _raw(chat: Chat) -> str:
    """Return a template that joins the messages' texts inside the tokenizer's own special tokens."""
    tokenizer = chat.tokenizer
    encoded = tokenizer(_PROBES[0], return_special_tokens_mask=True)
    tokens, added = encoded["input_ids"], encoded["special_tokens_mask"]
    before, after = tokens[: added.index(0)], tokens[len(added) - added[::-1].index(0) :]
    start, end = (_literal("".join(tokenizer.convert_ids_to_tokens(part))) for part in (before, after))
    probes = [as_messages(text) for text in _PROBES]
    expected = [chat.encode(messages) for messages in probes]
    for text in _RAW_TEXTS:
        template = _RAW % (start, text, end)
        if tokenizer.apply_chat_template(probes, chat_template=template, return_dict=False) == expected:
            return template
    raise UsageError(
        "No chat template gives the tokens that this tokenizer makes of raw text, so an export would reply "
        "differently from the run. Use the model through covey.load."
    )


def _literal(value: Any) -> str:
    """Return a Jinja literal. Jinja accepts Python's spelling of anything that JSON can hold."""
    return repr(json.loads(json.dumps(value, default=str)))
