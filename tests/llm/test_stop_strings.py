"""task.stop, against transformers' whole reply and a search of the whole text."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers

import covey
import tiny
from covey import UsageError
from covey.llm.engine.protocol import Limits, Request
from covey.llm.engine.vllm_client import VllmEngine
from covey.llm.model.chat import Chat
from covey.llm.model.stop_strings import StopStrings, StopWatcher
from covey.recipe import loading
from covey.recipe.validation import validate
from runs import train


def bytes_chat():
    """A token for each byte, decoded as by Llama 2's tokenizer."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    decoders = tokenizers.decoders
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    return Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=core), False)


def watched(chat, text, stop, thinking=False):
    """The reply's text, and what was never generated."""
    watcher, tokens = StopWatcher(StopStrings(stop, chat, thinking)), list(text.encode())
    for length in range(1, len(tokens) + 1):
        if (reply := watcher.final_text(tokens[:length])) is not None:
            return reply, bytes(tokens[length:]).decode()
    return None


@pytest.mark.parametrize(
    ("text", "stop", "thinking", "expected"),
    [
        ("a😀\nb", ["\n"], False, ("a😀", "b")),
        ("aQ: b Q: c", ["x", " Q:"], False, ("aQ: b", " c")),
        ("é€。b", ["。"], False, ("é€", "b")),
        ("a.b", ["a*"], False, None),
        ("<think>a\nb</think>\n\nc\nd", ["\n"], False, ("<think>a\nb</think>\n\nc", "d")),
        ("\na\n</think>\nc\nd", ["\n"], True, ("\na\n</think>\nc", "d")),
        ("a\nb", ["\n"], True, None),
        ("<think>a\nb</think>c", ["\n", "</think>"], False, ("<think>a\nb", "c")),
        ("</think>c", ["</think>"], True, ("", "c")),
    ],
)
def test_a_reply_ends_at_its_first_stop_string_outside_thinking(text, stop, thinking, expected):
    assert watched(bytes_chat(), text, stop, thinking) == expected


def test_the_tokens_decoded_grow_in_proportion_to_the_reply():
    def decoded(count):
        chat, lengths = bytes_chat(), []
        chat.decode = lambda tokens: lengths.append(len(tokens)) or bytes(tokens).decode()
        assert watched(chat, "<think>" + "a\n" * count + "</think>" + "b" * count + "\n", ["\n"])
        return sum(lengths)

    assert decoded(1000) < 2.2 * decoded(500)


def test_rewards_transcripts_generate_and_the_export_see_the_cut_reply(llama):
    rows = [{"prompt": f"{number}+1", "answer": "a"} for number in range(8)]
    Path("test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("reward.py").write_text("def size(completions):\n    return [len(x) for x in completions]\n")
    questions, base, tokenizer = [row["prompt"] for row in rows], tiny.reference(llama), tiny.tokenizer()
    prompts = [tokenizer.encode(f"<user>{question}<end><assistant>") for question in questions]
    whole = [tiny.greedy(base, prompt, 12) for prompt in prompts]
    stop = tokenizer.decode(next(tokens for tokens in whole if len(tokens) == 12)[-2:])
    expected = {}
    for question, tokens in zip(questions, whole, strict=True):
        ends = (at for at in range(len(tokens) + 1) if stop in tokenizer.decode(tokens[:at]))
        length = next(ends, len(tokens))
        text = tokenizer.decode([token for token in tokens if token not in (tiny.EOS, tiny.END)])
        truncated = stop not in text and tokens[-1] not in (tiny.EOS, tiny.END)
        expected[question] = text.partition(stop)[0], length, truncated
    assert len(set(expected.values())) > 1

    task = {"name": "dataset", "train": "test.jsonl", "test": "test.jsonl", "reward": "reward.py:size"}
    changes = {"task.stop": stop, "task.max_tokens": 12, "eval.episodes": 8}
    run = train(tiny.recipe(llama, steps=0) | {"task": task}, "run", changes)
    found = {}
    for episode in map(json.loads, max((run / "transcripts").iterdir()).read_text().splitlines()):
        (question, reply), (turn,) = (x["content"] for x in episode["messages"]), episode["turns"]
        found[question] = reply, turn["length"], turn["truncated"]
        assert episode["reward"] == len(reply)
    assert found == expected
    model, replies = covey.load(run), [text for text, _, _ in expected.values()]
    assert model.generate(questions) == replies
    assert tiny.replies_of(model.export(Path("out"), False), questions) == replies


def test_what_vllm_generates_past_a_stop_string_is_dropped():
    request = Request(0, [1], 5, print, stop=StopWatcher(StopStrings(["bc"], bytes_chat(), False)))
    reply = VllmEngine(None, [0], Limits(1, 1), 1)._completion(request, list(b"abcde"), [-1.0] * 5)
    assert (reply.text, reply.tokens, reply.log_probs, reply.truncated) == ("a", [*b"abc"], [-1.0] * 3, False)


def stop_of(typed):
    tables = loading.override(tiny.recipe("model"), loading.parse_overrides([f"task.stop={typed}"]))
    return validate(validate(tables).tables()).task.stop  # as a resumed run reads it


def test_the_command_lines_spellings():
    assert stop_of(r"\n\nQ:") == stop_of(r'"\n\nQ:"') == ("\n\nQ:",)
    assert stop_of("well, then") == ("well, then",)
    assert stop_of(r"""["\n", '\text', 7]""") == ("\n", r"\text", "7")
    for empty in ("[]", '""'):
        with pytest.raises(UsageError, match="not empty"):
            stop_of(empty)
