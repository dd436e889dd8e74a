import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import covey
from covey import UsageError
from covey.reports import output, runs, tables
from covey.reports.groups import compare
from covey.reports.intervals import Estimate
from covey.reports.lineage import lineage
from variants import variant


def compared(*paths):
    (comparison,) = compare(runs.read(map(Path, paths)))
    return comparison


@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(2, 9))
def test_intervals_and_tests_are_scipys(seed, count, other_count):
    rng = np.random.default_rng(seed)
    one, other = rng.normal(2, 1, count), rng.normal(0, 2, other_count)
    estimate = Estimate.of(one.tolist())
    assert estimate.mean + estimate.margin == pytest.approx(
        stats.ttest_1samp(one, 0).confidence_interval().high
    )
    test = stats.ttest_ind(one, other, equal_var=False)
    assert estimate.beats(Estimate.of(other.tolist()), 2) == (test.statistic > 0 and test.pvalue < 0.025)


@pytest.mark.parametrize(("gap", "verdict"), [(0.5, "within noise"), (20, "sigma=0.2 is clearly ahead")])
def test_seeds_are_grouped_and_ranked(run, gap, verdict):
    for seed in range(3):
        variant(run, f"a{seed}", seed, seed=seed)
        variant(run, f"b{seed}", seed + gap, seed=seed, sigma=0.2)
    comparison = compared("many")
    assert [(x.label, x.seeds, x.score.mean) for x in comparison.groups] == [
        ("sigma=0.2", 3, 1 + gap),
        ("sigma=0.1", 3, 1),
    ]
    assert verdict in comparison.verdict()
    assert (comparison.differing, comparison.warnings()) == (["method.sigma"], [])
    assert [row[4] for row in tables.ranking(comparison)][::2] == ["each seed", "0, 1, 2"]


@pytest.mark.parametrize("change", [{"eval.seed": 1}, {"task.args.length": 2}, {"eval.episodes": 2}])
def test_an_evaluation_under_other_settings_is_unfair(run, change):
    covey.evaluate(run, change, out=Path("other"))
    comparisons = compare(runs.read([run, Path("other")]))
    assert "other (evaluation)" in [group.label for group in comparisons[-1].groups]
    assert len(comparisons) == (2 if "task.args.length" in change else 1)
    (warning,) = output.write([run, Path("other")], Path("report.html"))
    assert "unfair" in warning and next(iter(change)) in warning


def test_a_repeat_is_no_new_seed_and_other_workers_are_no_new_setting(run):
    for name, seed, workers in ("a", 0, 1), ("b", 1, 2):
        variant(run, name, seed, seed=seed, workers=workers)
    (group,) = compared("many").groups
    assert (group.seeds, group.score.mean) == (2, 0.5)
    (group,) = compared("many/a", run).groups
    assert group.seeds == 1


def test_a_failed_last_evaluation_ranks_last(run):
    broken = variant(run, "broken", None, sigma=0.2)
    log = broken / "metrics.jsonl"
    log.write_text('"eval/failed": 4'.join(log.read_text().rsplit('"eval/failed": 0', 1)))
    variant(run, "poor", -1000)
    assert [x.remarks() for x in compared("many").groups] == [[], ["last evaluation had failures"]]


def test_a_folder_of_sweeps_is_read_and_the_rest_is_named(run, caplog):
    variant(run, "sweep/a", 0)
    Path("many/photos").mkdir()
    assert [one.name for one in runs.read([Path("many")])] == ["a"]
    assert "many/photos" in caplog.text


def test_a_run_that_was_killed_mid_line_or_at_its_start_reports(run):
    killed, unborn = variant(run, "killed", 9, sigma=0.2), variant(run, "unborn", 9, sigma=0.3)
    (killed / "metrics.jsonl").write_bytes((killed / "metrics.jsonl").read_bytes()[:-30])
    (unborn / "metrics.jsonl").unlink()
    shutil.rmtree(unborn / "checkpoints")
    groups = compared("many", run).groups
    assert [(x.runs[0].last["step"], x.remarks()) for x in groups] == [
        (6, []),
        (5, ["1 unfinished"]),
        (0, ["1 unfinished"]),
    ]
    output.write([Path("many")], Path("report.html"))
    assert "under way, or stopped" in Path("report.html").read_text()


def test_what_is_no_run_is_named_and_a_run_is_not_overwritten(run):
    Path("photos").mkdir()
    with pytest.raises(UsageError, match="photos is not a run"):
        output.write([run, Path("photos")], Path("report.html"))
    with pytest.raises(UsageError, match="would be lost"):
        output.write([run], run / "metrics.jsonl")
    assert not Path("report.html").exists()


def test_no_code_that_a_recipe_names_is_run(run, tmp_path):
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    text = (run / "recipe.toml").read_text().replace('"ars"', f'"{tmp_path}/trap.py:Mine"')
    (run / "recipe.toml").write_text(text)
    output.write([run], Path("report.html"))
    assert not Path("sprung").exists()


def test_the_lineage_follows_the_final_model_back_through_its_parents(run):
    def selection(step, parents, best):
        row = {"step": step, "seconds": step, "samples": step, "train/best": best}
        for member, parent in enumerate(parents):
            row |= {f"member/{member}/parent": parent, f"member/{member}/lr": 10 * step + member}
        return json.dumps(row) + "\n"

    history = selection(1, [0, 1, 2], 0), selection(2, [2, 1, 2], 2), selection(3, [0, 0, 2], 0)
    (run / "metrics.jsonl").write_text("".join(history) + selection(4, [0, 1, 1], 1))
    tree, lr = lineage(*runs.read([run]))
    assert tree["data"][1]["y"] == [2, 2, 0, 1]
    assert lr["data"][0]["y"] == [12, 22, 30, 41]
