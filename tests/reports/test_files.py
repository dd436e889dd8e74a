"""Tables as CSV, and figures as SVG and PDF."""

import csv
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

from covey import UsageError
from covey.reports import output
from variants import edit_recipe, evaluated, variant


def table(name, score=None):
    output.write([Path("many")], Path(name), score)
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(rows, key):
    return [row[key] for row in rows]


def figure_texts():
    notes = output.write([Path("many")], Path("figure.svg"))
    return [text.text for text in ElementTree.parse("figure.svg").iterfind(".//{*}text")], notes


def test_the_three_tables_hold_every_seed_in_full(run):
    for seed, reward in enumerate([212.123456789, -76, 217]):
        evaluated(run, str(seed), {0: -90, 2 + seed: reward, 6: reward}, seed=seed)
    evaluated(run, "killed", {0: -90}, seed=10)
    (group,) = table("table.csv", score=200)
    assert float(group["mean"]) == pytest.approx(353.123456789 / 3, rel=1e-12)
    expected = {"seeds": "3", "median": "212.123456789", "iqm_low": "", "before": "-90.0", "reached": "2"}
    assert (expected | {"not_reached": "2", "samples_to_score": "inf"}).items() <= group.items()
    seeds = table("table.seeds.csv", score=200)
    assert column(seeds, "reward") == ["212.123456789", "-76", "217", "-90"]
    assert column(seeds, "counted") == ["True", "True", "True", "False"]
    assert [*map(float, column(seeds, "seconds_to_score"))] == [20, math.inf, 40, math.inf]
    assert column(table("curves.csv"), "step") == [*"026", *"036", *"046", "0"]


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t", "\r", " ="])
def test_text_that_a_spreadsheet_would_run_stays_text_and_negative_numbers_stay_numbers(run, start):
    for name, setting in (f"{start}1+1", '"=A1"'), ("plain", -0.5):
        edit_recipe(variant(run, name, -3), "[method]", f"[method]\nbias = {setting}")
    rows = sorted(table("seeds.csv"), key=lambda row: row["run"])
    assert rows[0]["run"].startswith("'") and rows[0]["run"].endswith("1+1") and rows[1]["run"] == "plain"
    assert (column(rows, "method.bias"), column(rows, "reward")) == (["'=A1", "-0.5"], ["-3", "-3"])


def test_a_figures_text_is_text_whatever_matplotlib_is_set_to(run):
    name = r"_$\frac{$ <b>&"
    edit_recipe(variant(run, "a", 1), '"ars"', f"'{name}'")
    with matplotlib.rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True}):
        before = matplotlib.rcParams.copy()
        texts, _ = figure_texts()
        output.write([Path("many")], Path("figure.pdf"))
        assert matplotlib.rcParams.copy() == before
    assert [text for text in texts if "$" in text] == [f"{name} (1 seed)"]
    assert {"samples", "seconds of training", "held-out reward"} <= set(texts)
    pdf = Path("figure.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_a_figure_says_which_groups_it_leaves_out_and_shows_short_runs(run):
    for number in range(1, 11):
        evaluated(run, str(number), {0: 0, 6 * number**3: number}, sigma=number)
    texts, (note,) = figure_texts()
    assert "9 leading settings of 10" in note
    assert "sigma=2 (1 seed)" in texts and "sigma=1 (1 seed)" not in texts
    assert "samples (log scale)" in texts


@pytest.mark.parametrize("name", ["a.html", "a.csv", "a.seeds.csv", "a.curves.csv", "a.svg"])
def test_a_run_with_no_evaluation_yet_is_reported(run, name):
    (run / "metrics.jsonl").unlink()
    shutil.rmtree(run / "checkpoints")
    assert output.write([run], Path(name), score=1) == []


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("a.csv", b",notes\r\n", b",notes,mine\r\n"),
        ("a.svg", b"<svg xmlns", b"<svg\n   inkscape:version='1.4' xmlns"),
        ("a.pdf", b"%\xac\xdc \xab\xba", b"%\xd0\xd4\xc5\xd8"),  # as pdfTeX starts a paper
    ],
)
def test_a_file_that_was_made_from_an_output_is_kept(run, name, old, new):
    output.write([run], out := Path(name))
    out.write_bytes(mine := out.read_bytes().replace(old, new, 1))
    with pytest.raises(UsageError, match="would be lost"):
        output.write([run], out)
    assert out.read_bytes() == mine


@pytest.mark.parametrize(
    ("name", "score", "message"),
    [("a.png", None, r"\.svg or \.pdf"), ("a.csv", math.nan, "finite"), ("a.csv", "high", "finite")],
)
def test_a_mistake_is_refused_before_any_run_is_read(name, score, message):
    with pytest.raises(UsageError, match=message):
        output.write([Path("missing")], Path(name), score)
