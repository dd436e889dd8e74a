import numpy as np
import pytest

from covey.reports import output
from runs import TOYS, recipe, rows, train

REPORTER = f"{TOYS.with_name('puzzles.py')}:Reporter"


def test_the_numbers_in_info_reach_the_log_and_the_report(tmp_path):
    run = train(recipe(REPORTER, 2), "run", {"eval.episodes": 8, "compute.chunk": 3})
    lengths = np.arange(1, 9)
    figures = {
        key: x for key, x in rows(run)[-1].items() if key.startswith(("eval/su", "eval/me", "eval/la"))
    }
    assert figures == pytest.approx(
        {
            "eval/success": 2 / 8,
            "eval/mean/time": ((lengths + 1) / 2).mean(),
            "eval/last/time": lengths.mean(),
            "eval/mean/<b>odd": 0.5,
            "eval/last/<b>odd": 0.5,
        }
    )
    output.write([run], tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert "0.25 → 0.25" in text
    assert "mean/&lt;b&gt;odd" in text
    assert "<b>odd" not in text


def test_a_task_that_never_says_has_no_success():
    assert "eval/success" not in rows(train(recipe("Bandit", 0), "run"))[0]
