"""Covey names some of its own code in strings, to import it late. No other tool checks those names."""

import re
from pkgutil import resolve_name

import pytest

from runs import ROOT

STRINGS = sorted(
    {
        name
        for file in (ROOT / "src").rglob("*.py")
        for name in re.findall(r'"(covey\.[\w.]+:\w+)"', file.read_text())
    }
)


def test_there_are_strings_to_check():
    assert "covey.evolution.ars:Ars" in STRINGS


@pytest.mark.parametrize("name", STRINGS)
def test_a_string_names_something(name):
    assert callable(resolve_name(name))
