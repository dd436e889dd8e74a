import runpy
from pathlib import Path

import pytest

from dialogue import played

EXAMPLES = Path(__file__).parents[3] / "examples"
brief = runpy.run_path(str(EXAMPLES / "reward.py"))["brief"]
Guess = runpy.run_path(str(EXAMPLES / "guess.py"))["Guess"]


@pytest.mark.parametrize(
    ("reply", "right"),
    [("12.0", 1), ("It is 12.", 1), ("11 or 12", 0), ("10, 11, 12", 0), ("-12", 0), ("0.12", 0), ("", 0)],
)
def test_the_examples_pay_for_one_right_number(reply, right):
    assert brief([reply] * 3, [[]] * 3, ["12", 12, 12.0]) == [right] * 3
    assert played(Guess(turns=1).play(12), reply).parts["found"] == right
