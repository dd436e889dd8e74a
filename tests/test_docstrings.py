"""The `>>>` examples in the docstrings of the public names."""

import doctest

import pytest

import covey

EXAMPLES = [
    test
    for name in covey.__all__
    for test in doctest.DocTestFinder().find(getattr(covey, name), name, globs={})
    if test.examples
]


def case(test):
    trains = any("covey.train(" in example.source for example in test.examples)
    slow = trains and not test.name.endswith("Error")  # those examples stop before any training
    return pytest.param(test, id=test.name, marks=[pytest.mark.slow] if slow else [])


def test_there_are_examples_to_run():
    assert "train" in [test.name for test in EXAMPLES]


@pytest.mark.parametrize("test", [case(test) for test in EXAMPLES])
def test_an_example_prints_what_its_docstring_says(test):
    test.globs["__name__"] = "__main__"
    output = []
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=output.append)
    assert not results.failed, "".join(output)
