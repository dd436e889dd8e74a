"""From messages to tokens, and from tokens to text."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from covey.errors import UsageError, nearest
from covey.llm.tasks.protocol import Message

_MARK = "COVEYMARK"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime.datetime(2025, 1, 1)


def as_messages(prompt: Any) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": str(prompt)}]
    if not (
        isinstance(prompt, Sequence)
        and prompt
        and all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in prompt)
    ):
        raise TypeError(
            f'a prompt is a string or a list of {{"role": ..., "content": ...}}, not {prompt!r:.200}'
        )
    messages: list[Message] = json.loads(json.dumps([dict(message) for message in prompt], allow_nan=False))
    return messages


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


class Chat:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any] | Literal[False]) -> None:
        self.tokenizer, self._arguments = tokenizer, arguments or {}
        self._raw = arguments is False or not tokenizer.chat_template
        # A template that prints today's date would make each day's run another one.
        self._template = (
            ""
            if self._raw
            else _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), tokenizer.get_chat_template())
        )
        if arguments and self._raw:
            raise UsageError("model.chat has arguments, but the model has no chat template. Leave them out.")
        for key in self._arguments:
            if key not in (words := set(re.findall(r"\w+", self._template))):
                match = nearest(key, sorted(words))
                hint = f'Did you mean "{match}"?' if match else "Leave it out."
                raise UsageError(f"model.chat.{key} is no argument of the model's chat template. {hint}")

    def encode(self, messages: list[Message], label: str = "a prompt") -> list[int]:
        if self._raw:
            text = "\n\n".join(str(message["content"]) for message in messages)
            special = not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        else:
            text, special = self._render(messages, label, add_generation_prompt=True), False
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=special, verbose=False)
        if not tokens:
            raise UsageError(f"There is no text in {label}, so the model has nothing to answer.")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def stops(self, module: Any) -> set[int]:
        """Every token that ends a turn. A model's files often disagree, and some omit the template's."""
        stops: set[int] = set()
        for source in (module.generation_config, module.config.get_text_config(), self.tokenizer):
            ids = getattr(source, "eos_token_id", None)
            stops.update([ids] if isinstance(ids, int) else ids or [])
        if not self._raw:
            turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
            ending = self._render(turn, "a plain conversation").partition(_MARK)[2].strip()
            added = self.tokenizer.added_tokens_decoder
            first = self.tokenizer.encode(ending, add_special_tokens=False)[:1]
            stops.update(token for token in first if token in added and added[token].special)
        return stops

    def _render(self, messages: list[Message], label: str, **options: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, chat_template=self._template, **options, **self._arguments
                )
            )
        except Exception as error:  # a template raises whatever it likes
            raise UsageError(
                f"The model's chat template refused {label}: {error}. Check task.system, the roles in the "
                "prompts and model.chat, or send raw text with model.chat = false."
            ) from None
