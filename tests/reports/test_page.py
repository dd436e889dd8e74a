"""In a real Chromium."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy import stats

import covey
import tiny
from covey.reports import output
from games import Hostile
from runs import command, recipe, train
from variants import variant

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")


@contextmanager
def browsed(file):
    """With every chart drawn. It must log no error, and fetch nothing."""
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        trouble, address = [], Path(file).resolve().as_uri()
        tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        tab.on("pageerror", lambda error: trouble.append(error))
        tab.on("request", lambda request: request.url != address and trouble.append(request.url))
        tab.goto(address)
        tab.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
        tab.evaluate("dispatchEvent(new Event('beforeprint'))")
        tab.wait_for_function("() => !document.querySelector('[data-chart]:not(.js-plotly-plot)')")
        yield tab
        assert not trouble


def test_a_control_page_draws_everything_and_hides_what_is_unticked():
    for sigma, lr in [(0.1, 0.01), (0.1, 0.02), (30, 0.01), ("auto", 0.02)]:
        train(recipe("Track"), f"sweep/{sigma}-{lr}", {"method.sigma": sigma, "method.lr": lr})
    result = command("report", "sweep", "--out", "pages/report.html")
    assert (result.returncode, result.stdout) == (0, "pages/report.html\n")
    with browsed("pages/report.html") as tab:
        for words in ("sigma too large", "Settings that differ", "The probe chose", "training: episodes"):
            assert words in tab.text_content("section")
        assert tab.locator(".hm").count() == 1
        lines = tab.locator("[data-chart]").first.locator(".scatterlayer .points:has(.point)")
        assert lines.count() == 4
        tab.locator("input").first.uncheck()
        tab.wait_for_function("() => document.querySelector('[data-chart]').data[0].visible === false")
        assert lines.count() == 3


def test_each_seed_is_drawn_and_the_tables_and_a_chart_can_be_saved(run):
    for seed, reward in enumerate([212, -76, 217]):
        variant(run, str(seed), reward, seed=seed)
    for name in ("report.html", "report.csv", "report.seeds.csv"):
        output.write([Path("many")], Path(name), score=200)
    with browsed("report.html") as tab:
        for words in ("212.0, -76.0, 217.0", "Time to a reward of 200", "2 of 3", "not reached in"):
            assert words in tab.text_content("section")
        chart = tab.locator("[data-chart]").first
        assert chart.locator(".js-line").count() == 4
        tab.get_by_label("Show each seed").uncheck()
        expect(chart.locator(".js-line")).to_have_count(1)
        for name in ("report.csv", "report.seeds.csv"):
            with tab.expect_download() as download:
                tab.get_by_role("link", name=name).click()
            assert download.value.path().read_bytes() == Path(name).read_bytes()
        chart.hover()
        with tab.expect_download() as download:
            chart.get_by_label("Download plot as an SVG").click()
        assert ">steps</text>" in download.value.path().read_text()


def test_a_language_page_pairs_transcripts_and_keeps_their_text_as_text(llama):
    run = train(tiny.recipe(llama, "Hostile", steps=2), "<b>run", {"eval.episodes": 8})
    covey.evaluate(run, {"eval.temperature": 1}, out=Path("warm"))
    covey.evaluate(tiny.recipe(llama, "Hostile"), {"eval.episodes": 8}, out=Path("base"))
    output.write([run, Path("warm"), Path("base")], Path("report.html"))
    before, after = (
        np.array([json.loads(line)["reward"] for line in file.read_text().splitlines()])
        for file in sorted(run.glob("transcripts/*"))
    )
    with browsed("report.html") as tab:
        assert tab.evaluate("window.hacked") is None
        assert tab.locator("section img, section script").count() == 0
        text = tab.text_content("body")
        assert Hostile.ATTACK[:41] in text and "\x1b" not in text
        for words in ("unfair", "eval.temperature", "Kinds of invalid move", "length by turn", "<b>run"):
            assert words in text
        assert tab.locator(".problem").first.locator("article").count() == 4
        shown = tab.locator("tr:has-text('lora-es, before') td").nth(2).text_content()
    high = stats.ttest_rel(after, before).confidence_interval().high
    assert sum(map(float, shown.split("±"))) == pytest.approx(high, abs=2e-3)
