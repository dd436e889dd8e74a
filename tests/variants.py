"""Copies of a finished run with other settings and scores, for tests of reports."""

import json
import shutil
from pathlib import Path

from runs import rows


def variant(run, name, reward, **settings):
    """A copy of the run, with other settings and another last score."""
    copy = Path(shutil.copytree(run, Path("many", name)))
    text = (copy / "recipe.toml").read_text()
    for key, value in settings.items():
        old = next(line for line in text.splitlines() if line.startswith(f"{key} ="))
        text = text.replace(old, f"{key} = {value}", 1)
    (copy / "recipe.toml").write_text(text)
    *earlier, last = rows(copy)
    relog(copy, [*earlier, last | {"eval/reward": reward}])
    return copy


def evaluated(run, name, rewards, **settings):
    """A copy with `rewards` at those steps. A step takes 10 seconds and 1,000 samples, and 6 finish it."""
    copy = variant(run, name, 0, **settings)
    counters = ({"step": step, "seconds": 10.0 * step, "samples": 1000 * step} for step in rewards)
    relog(copy, [row | {"eval/reward": rewards[row["step"]]} for row in counters])
    return copy


def relog(run, new_rows):
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in new_rows))


def edit_recipe(run, old, new):
    text = (run / "recipe.toml").read_text()
    assert old in text
    (run / "recipe.toml").write_text(text.replace(old, new, 1))
