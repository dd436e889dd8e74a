import pytest

import tiny
from covey import UsageError
from covey.llm.model.chat import Chat, as_messages


@pytest.mark.parametrize(("template", "arguments"), [(tiny.TEMPLATE, {}), (tiny.TEMPLATE, False), (None, {})])
def test_a_prompt_has_exactly_one_bos(template, arguments):
    tokens = Chat(tiny.tokenizer(template), arguments).encode(as_messages("abc"))
    assert (tokens[0], tokens.count(tiny.BOS)) == (tiny.BOS, 1)
    assert (tiny.END in tokens) == (template is not None and arguments is not False)


def test_raw_text_that_brings_its_bos_gets_no_other():
    assert Chat(tiny.tokenizer(), False).encode(as_messages("<bos>abc")).count(tiny.BOS) == 1


def test_the_template_gets_its_arguments():
    chat = Chat(tiny.tokenizer(), {"opening": "well"})
    assert chat.decode(chat.encode(as_messages("abc"))) == "<bos><user>abc<end><assistant>well"
    with pytest.raises(UsageError, match="no chat template"):
        Chat(tiny.tokenizer(None), {"opening": "well"})


def test_a_misspelt_argument_is_refused():
    with pytest.raises(UsageError, match='Did you mean "opening"'):
        Chat(tiny.tokenizer(), {"opning": "well"})


def test_a_template_that_prints_the_date_prints_the_same_one_every_day():
    chat = Chat(tiny.tokenizer("{{ strftime_now('%d %m %Y') }}"), {})
    assert chat.decode(chat.encode(as_messages("a"))) == "01 01 2025"


def test_a_template_that_refuses_is_quoted():
    with pytest.raises(UsageError, match=r"no system role.*task\.system"):
        Chat(tiny.tokenizer("{{ raise_exception('no system role') }}"), {}).encode(as_messages("a"))


def test_stops_come_from_the_model_the_tokenizer_and_the_template(tmp_path):
    model = tiny.reference(tiny.save(tmp_path, generation={"eos_token_id": [20, 21]}))
    assert Chat(tiny.tokenizer(), {}).stops(model) == {20, 21, tiny.EOS, tiny.END}
    assert Chat(tiny.tokenizer(), False).stops(model) == {20, 21, tiny.EOS}


def test_special_tokens_are_kept_in_the_text():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    tokens = tokenizer.encode("[TOOL_CALLS]a", add_special_tokens=False)
    assert Chat(tokenizer, {}).decode(tokens) == "[TOOL_CALLS]a"


def graded(chat, reply, question="abc", **arguments):
    return chat.after_thinking(reply, chat.prompt(as_messages(question), "a prompt", arguments))


@pytest.mark.parametrize(
    ("opens", "closes"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|channel>thought", "<channel|>"),
    ],
)
def test_thinking_is_no_answer_whoever_opened_it(opens, closes):
    chat = Chat(tiny.tokenizer(), {})
    for opening in (opens, f"{opens}\n", f"{opens}\nOkay, "):
        assert graded(chat, "41", opening=opening) == ""
        assert graded(chat, f"41{closes}42", opening=opening) == "42"
    assert graded(chat, f"{opens}41") == graded(chat, f"{opens}40{closes}{opens}41") == ""
    assert graded(chat, f"{opens}41{closes}42") == "42"
    assert graded(chat, "42", opening=f"{opens}\n\n{closes}\n\n") == "42"
    assert graded(chat, "42", question=f"Reason after {opens}") == "42"

    raw = Chat(tiny.tokenizer(), False)
    assert graded(raw, "41", question=f"Assistant: {opens}\n") == ""
    assert graded(raw, "42", question=f"You may use {opens} tags.\nAssistant:") == "42"


def test_a_template_teaches_its_own_marks():
    tokenizer = tiny.tokenizer(
        "{% for m in messages %}<{{ m.role }}>{% if m.thinking %}<hm>{{ m.thinking }}<so>{% endif %}"
        "{% if m.role == 'assistant' %}<say>{% endif %}{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    tokenizer.add_tokens(["<hm>", "<so>", "<say>"], special_tokens=True)
    chat = Chat(tokenizer, {})
    assert [graded(chat, text) for text in ("<hm>41", "<hm>41<so><say>42", "<say>42")] == ["", "42", "42"]
    turns = [*as_messages("a"), {"role": "assistant", "content": "<say>42"}, *as_messages("b")]
    assert chat.decode(chat.encode(turns)) == "<user>a<end><assistant><say>42<end><user>b<end><assistant>"


TOOLS = [{"type": "function", "function": {"name": "add"}}]
WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tiny.TEMPLATE


@pytest.mark.parametrize("template", [WITH_TOOLS, {"default": tiny.TEMPLATE, "tool_use": WITH_TOOLS}])
def test_a_prompts_own_arguments_reach_the_template_as_in_transformers(template):
    tokenizer, messages = tiny.tokenizer(template), as_messages("abc")
    arguments = {"tools": TOOLS, "opening": "so"}
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments)["input_ids"]
    assert Chat(tokenizer, {"opening": "well"}).encode(messages, arguments=arguments) == expected
    assert tokenizer.decode(expected).startswith("add")


@pytest.mark.parametrize("chat", [{}, False])
def test_fields_that_the_template_would_drop_are_refused(chat):
    chat = Chat(tiny.tokenizer("You have no tools. {# tools #}" + tiny.TEMPLATE), chat)
    with pytest.raises(UsageError, match='row 3 comes with "tools"'):
        chat.encode(as_messages("a"), "row 3", {"tools": TOOLS})
    with pytest.raises(UsageError, match='"tool_calls"'):
        chat.encode([{"role": "assistant", "content": "", "tool_calls": TOOLS}, *as_messages("a")])
