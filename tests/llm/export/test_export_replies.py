"""An export, called as `covey export` says, gives the replies that the run recorded."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import covey
import tiny
from covey.llm.export import chat_template
from covey.llm.model.chat import Chat, with_system
from runs import slow, train

# What many models ship, and a run ignores. Only the template names the token that ends a turn.
SAMPLING = {"do_sample": True, "temperature": 3.0, "repetition_penalty": 5.0, "suppress_tokens": [tiny.END]}
DATED = tiny.TEMPLATE.replace("<bos>", "<bos>{{ strftime_now('%Y') }}")
TALKATIVE = {"task.system": "be brief", "model.chat.opening": "well"}


def conversations(run):
    file = max((run / "transcripts").iterdir())
    return [json.loads(line)["messages"] for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    ("method", "changes", "merge"),
    [
        ("lora-es", TALKATIVE, False),
        ("lora-es", TALKATIVE, True),
        ("lora-es", {"model.chat": False, "task.system": "be brief"}, False),
        slow("lora-es", TALKATIVE | {"model.quantize": "int8"}, False),
        slow("lora-es", {"model.quantize": "int4"}, False),
        slow("quantized-es", TALKATIVE, False),
        slow("full-es", {"model.chat": False}, False),
        slow("full-es", {"model.dtype": "float16"}, False),
    ],
)
def test_the_printed_call_and_a_run_on_the_export_reply_as_the_run_did(tmp_path, method, changes, merge):
    base = tiny.save(tmp_path / "base", template=DATED, generation=SAMPLING, intermediate_size=64)
    settings = {"eval.episodes": 8, "task.max_tokens": 24}
    run = train(tiny.recipe(base, method=method, steps=1), "run", changes | settings)
    *_, questions, replies = zip(*([x["content"] for x in talk] for talk in conversations(run)), strict=True)
    assert len(set(replies)) > 1
    call = covey.load(run).export(Path("out"), merge)
    assert tiny.replies_of(call, questions) == list(replies)

    dtype = {key: x for key, x in changes.items() if key == "model.dtype"}
    again = train(tiny.recipe(tmp_path / "out", steps=0), "again", settings | dtype)
    assert [talk[-1]["content"] for talk in conversations(again)] == list(replies)


@pytest.mark.slow
def test_an_adapter_on_trained_codes_replies_as_the_run_did(llama):
    codes = train(tiny.recipe(llama, method="quantized-es", steps=1), "codes")
    run = train(tiny.recipe("", steps=2) | {"model": {"init": str(codes)}}, "run", TALKATIVE)
    *_, questions, replies = zip(*([x["content"] for x in talk] for talk in conversations(run)), strict=True)
    assert tiny.replies_of(covey.load(run).export(Path("out"), False), questions) == list(replies)
    again = covey.load(train(tiny.recipe(Path("out").resolve(), steps=0), "again"))
    assert not again.is_base() and again.generate(list(questions)) == list(replies)


@pytest.mark.parametrize("systems", [["be brief"], ["be brief", None]])
def test_a_system_message_that_all_prompts_bring_travels_too(llama, systems):
    with Path("rows.jsonl").open("w") as file:
        for number in range(60):
            prompt = with_system([{"role": "user", "content": f"{number}+1"}], systems[number % len(systems)])
            print(json.dumps({"prompt": prompt, "answer": str(number + 1)}), file=file)
    task = {"name": "dataset", "train": "rows.jsonl", "max_tokens": 12}
    run = train(tiny.recipe(llama, steps=0) | {"task": task}, "run", {"eval.episodes": 8})
    talks = [talk for talk in conversations(run) if None not in systems or talk[0]["role"] == "user"]
    *_, questions, replies = zip(*([x["content"] for x in talk] for talk in talks), strict=True)
    model = covey.load(run)
    assert tiny.replies_of(model.export(Path("out"), False), questions) == list(replies)
    assert model.generate(list(questions)) == list(replies)


def test_an_adapters_call_names_every_stop_token_and_the_dtype(tmp_path):
    base = tiny.save(tmp_path / "base", generation={"eos_token_id": [20, 21]})
    run = train(tiny.recipe(base, steps=0), "run", {"model.dtype": "bfloat16"})
    exec(covey.load(run).export(Path("out"), False), names := {})
    assert names["model"].generation_config.eos_token_id == [tiny.EOS, tiny.END, 20, 21]
    assert str(names["model"].get_input_embeddings().weight.dtype) == "torch.bfloat16"


def rendered(template, messages, **arguments):
    return PLAIN.apply_chat_template(messages, chat_template=template, tokenize=False, **arguments)


PLAIN = tiny.tokenizer()
ECHO = "\n  {% macro show() %}{{ opening }}{% endmacro %}{{ messages | tojson }}{{ show() }}{{ documents }}"
TEXT = st.text(st.sampled_from("{}%#'\"\\\n\r -é😀\u2028\0a"), max_size=8)


@given(TEXT, TEXT | st.booleans() | st.dictionaries(TEXT, st.lists(st.integers())), st.booleans())
def test_any_system_message_and_argument_is_written_into_the_template(system, value, has_own):
    messages = [{"role": "system", "content": "own"}] * has_own + [{"role": "user", "content": "a"}]
    arguments = {"opening": value, "documents": [{"text": system}]}
    PLAIN.chat_template = ECHO
    template = chat_template.templates(Chat(PLAIN, arguments), system)
    assert rendered(template, messages) == rendered(ECHO, with_system(messages, system), **arguments)
    arguments["opening"] = "mine"
    assert rendered(template, messages, opening="mine") == rendered(
        ECHO, with_system(messages, system), **arguments
    )


def test_a_template_for_tools_gets_the_system_message_too():
    chat = Chat(tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": "{{ tools }}" + tiny.TEMPLATE}), {})
    messages, tools = [{"role": "user", "content": "a"}], [{"name": "add"}]
    exported = tiny.tokenizer(chat_template.templates(chat, "hi"))
    tokens = exported.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
    assert tokens == chat.encode(with_system(messages, "hi"), arguments={"tools": tools})


@pytest.mark.parametrize("around", ["$A", "<bos> $A", "<bos> $A <eos>"])
@pytest.mark.parametrize("space", ["first", "always", "never"])
def test_a_raw_text_template_gives_the_tokens_of_raw_text(around, space):
    vocabulary = {token: i for i, token in enumerate(["<bos>", "<eos>", *"▁\n?Helothr"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=space)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        around, special_tokens=[("<bos>", 0), ("<eos>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>"
    )
    chat = Chat(tokenizer, False)
    template = chat_template.templates(chat, None)
    for texts in (["the"], ["  other"], ["<bos>to"], ["ho", "the rot"]):
        messages = [{"role": "user", "content": text} for text in texts]
        tokens = tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]
        assert tokens == chat.encode(messages)
