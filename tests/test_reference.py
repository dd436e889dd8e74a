import pytest

from covey.reference import Reference, file_of, with_file


@pytest.mark.parametrize("text", ["env.py:Env", "mjx:a/robot.py:Arm", "/odd:folder/env.py:make"])
def test_a_reference_is_spelled_as_it_was_parsed(text):
    assert str(Reference.parse_task(text)) == text
    assert with_file(text, "new.py") == text.replace(file_of(text), "new.py") != text


@pytest.mark.parametrize("text", ["gym:module.py:Env-v0", "mjx:Hopper-v5", "env.py", "/data/rows.csv", "ars"])
def test_other_text_is_no_reference(text):
    assert Reference.parse_task(text) is None
    assert (file_of(text), with_file(text, "new")) == (text, "new")


def test_only_a_task_may_be_on_mjx():
    assert Reference.parse("mjx:robot.py:Arm") is None
