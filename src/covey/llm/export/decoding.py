"""How an export decodes as the run did: its generation config, and the code that generates a reply."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import transformers

from covey.llm.model.causal_lm import CausalLM
from covey.llm.model.chat import Chat, as_messages
from covey.llm.model.choices import ChoiceTrie
from covey.llm.model.reply_rules import ReplyRules
from covey.llm.model.stop_strings import StopStrings

_CHOICES_FILE = "choices.json"

_PROMPT = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
messages = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
"""
_ANY_REPLY = """\
tokens = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
tokens = [token for token in tokens if token not in (model.generation_config.eos_token_id or [])]
reply = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
print(reply)"""
_CHOICE = """\
start = inputs["input_ids"].shape[1]

# The reply is one of the run's task.choices. This file has the tokens of each.
import json

with open(folder + "/{file}") as file:
    choices = {{tuple(choice["tokens"]): choice["text"] for choice in json.load(file)}}

def allowed(_, ids):
    so_far = tuple(ids[start:].tolist())
    return [tokens[len(so_far)] for tokens in choices if tokens[: len(so_far)] == so_far]

def finished(ids, scores, **_):
    return ids.new_tensor([tuple(row[start:].tolist()) in choices for row in ids]).bool()

ids = model.generate(**inputs, prefix_allowed_tokens_fn=allowed, stopping_criteria=[finished])
reply = choices[tuple(ids[0, start:].tolist())]
print(reply)"""
# transformers' own `stop_strings` would also match in the thinking, and across the end of the prompt.
_UP_TO_STOP = """\
start = inputs["input_ids"].shape[1]

# The reply ends before the first of {strings!r}. The pattern's other matches skip the model's thinking.
import re

pattern = re.compile({pattern!r})

def text_and_stop(ids):
    tokens = [x for x in ids[start:].tolist() if x not in (model.generation_config.eos_token_id or [])]
    text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return text, next((match.start() for match in pattern.finditer(text) if match.lastindex), None)

def finished(ids, scores, **_):
    return ids.new_tensor([text_and_stop(row)[1] is not None for row in ids]).bool()

text, stop = text_and_stop(model.generate(**inputs, stopping_criteria=[finished])[0])
reply = text[:stop]
print(reply)"""


class Decoding(NamedTuple):
    settings: dict[str, Any]  # the arguments of transformers' GenerationConfig
    choices: ChoiceTrie | None
    stop: StopStrings | None

    @classmethod
    def of(
        cls,
        chat: Chat,
        network: CausalLM,
        max_tokens: int,
        choices: Sequence[str] | None,
        stop: Sequence[str] | None,
    ) -> Self:
        """Return greedy decoding, which ignores the base model's own sampling settings."""
        stops, pad = sorted(chat.stops(network.module)), chat.tokenizer.pad_token_id
        rules = ReplyRules(chat, network, choices, stop)
        trie = rules.choices({})
        settings = {
            "eos_token_id": stops or None,
            "pad_token_id": next(iter(stops), None) if pad is None else pad,
            "max_new_tokens": trie.longest if trie else max_tokens,
            "do_sample": False,
            "repetition_penalty": 1.0,
        }
        strings = rules.stop_strings(chat.prompt(as_messages("Hello"), "a greeting", {})) if stop else None
        return cls(settings, trie, strings)

    def save(self, folder: Path) -> None:
        transformers.GenerationConfig(**self.settings).save_pretrained(folder)
        if self.choices:
            listed = [{"text": text, "tokens": tokens} for tokens, text in self.choices.replies.items()]
            (folder / _CHOICES_FILE).write_text(json.dumps(listed))

    def snippet(self) -> str:
        """Return code that prints a reply, once `folder` and `model` are defined."""
        if self.choices:
            return _PROMPT + _CHOICE.format(file=_CHOICES_FILE)
        if self.stop:
            strings, pattern = list(self.stop.strings), self.stop.pattern.pattern
            return _PROMPT + _UP_TO_STOP.format(strings=strings, pattern=pattern)
        return _PROMPT + _ANY_REPLY
