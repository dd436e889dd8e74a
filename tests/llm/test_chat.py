import pytest

import tiny
from covey import UsageError
from covey.llm.chat import Chat, as_messages


@pytest.mark.parametrize(("template", "arguments"), [(tiny.TEMPLATE, {}), (tiny.TEMPLATE, False), (None, {})])
def test_a_prompt_has_exactly_one_bos(template, arguments):
    tokens = Chat(tiny.tokenizer(template), arguments).encode(as_messages("abc"))
    assert (tokens[0], tokens.count(tiny.BOS)) == (tiny.BOS, 1)
    assert (tiny.END in tokens) == (template is not None and arguments is not False)


def test_raw_text_that_brings_its_bos_gets_no_other():
    assert Chat(tiny.tokenizer(), False).encode(as_messages("<bos>abc")).count(tiny.BOS) == 1


def test_the_template_gets_its_arguments():
    chat = Chat(tiny.tokenizer(), {"opening": "well"})
    assert chat.decode(chat.encode(as_messages("abc"))) == "abcwell"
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
