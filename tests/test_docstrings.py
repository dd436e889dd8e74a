"""The `>>>` examples in the docstrings."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

import covey

SOURCE = Path(covey.__file__).parent
MODULES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text()
]
EXAMPLES = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(import_module(name), globs={})
    if test.examples
]


def case(test):
    trains = any(re.search(r"covey\.(train|sweep|evaluate)\(", example.source) for example in test.examples)
    slow = trains and not test.name.endswith("Error")  # those examples stop before any training
    return pytest.param(test, id=test.name, marks=[pytest.mark.slow] if slow else [])


def test_there_are_examples_to_run():
    assert "covey.api.train" in [test.name for test in EXAMPLES]


@pytest.mark.parametrize("test", [case(test) for test in EXAMPLES])
def test_an_example_prints_what_its_docstring_says(test):
    test.globs["__name__"] = "__main__"
    output = []
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=output.append)
    assert not results.failed, "".join(output)
