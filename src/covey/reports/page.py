"""Renders the report: one HTML page, for one run or many, that needs no network."""

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from covey.errors import printable
from covey.reports import breakdowns, csv_files, tables
from covey.reports.aggregates import ENOUGH_SEEDS
from covey.reports.charts import Chart, colour
from covey.reports.curves import curve
from covey.reports.groups import Comparison
from covey.reports.lineage import lineage
from covey.reports.series import AXES
from covey.reports.time_to_score import target
from covey.reports.transcripts import Transcripts
from covey.run import sigma_search

_BEHAVIOUR = tuple(
    f"eval/{x}"
    for x in ("success", "parts/", "exact", "length", "truncated", "format", "kl", "mean/", "last/")
)
_NOT_CHARTED = ("eval/reward", "train/reward", "eval/stderr", "eval/episodes", "eval/turn-", *AXES)
_METRICS, _LINEAGES, _PROBES = 40, 4, 30  # the most that are shown for a task


def render(comparisons: Sequence[Comparison], score: float | None, warnings: list[str]) -> bytes:
    charts: list[Chart] = []

    def placed(chart: Chart) -> int:
        charts.append(chart)
        return len(charts) - 1

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda x: printable(x) if type(x) is str else x,
    )
    page = pages.get_template("page.html").render(
        runs=sum(len(one.runs) for one in comparisons),
        warnings=warnings,
        tasks=[_task(one, score) for one in comparisons],
        downloads={
            name: base64.b64encode(table(comparisons, score)).decode()
            for name, table in (("report.csv", csv_files.groups), ("report.seeds.csv", csv_files.seeds))
        },
        enough_seeds=ENOUGH_SEEDS,
        placed=placed,
        colour=colour,
        plotly=Markup(get_plotlyjs()),
        # A "<" in a label could otherwise end the script.
        charts=lambda: Markup(json.dumps(charts, separators=(",", ":")).replace("<", "\\u003c")),
    )
    return page.encode()


def _task(comparison: Comparison, score: float | None) -> dict[str, Any]:
    groups, all_runs, aim = comparison.groups, comparison.runs, target(comparison, score)
    metrics = {key for run in all_runs for key in run.metrics()}
    leading = [key for prefix in _BEHAVIOUR for key in sorted(metrics) if key.startswith(prefix)]
    others = sorted(key for key in metrics - {*leading} if not key.startswith(_NOT_CHARTED))
    rewards = [
        curve(title, groups, key, against, aim.score if aim and key == "eval/reward" else None)
        for key, title in (("eval/reward", "Held-out reward"), ("train/reward", "Training reward"))
        for against in AXES
    ]
    findings = defaultdict(list)
    for run in all_runs:
        for finding in run.findings:
            findings[finding.fault].append((run.name, finding.text))
    transcripts = Transcripts(comparison)
    return {
        "comparison": comparison,
        "ranking": tables.ranking(comparison),
        "target": aim,
        "times": tables.times_to_score(comparison, aim.score) if aim else [],
        "findings": findings,
        "rewards": [*filter(None, rewards)],
        "heat_maps": [*breakdowns.heat_maps(comparison)],
        "settings": tables.settings(comparison),
        "method_settings": tables.method_settings(comparison),
        "behaviour_table": tables.behaviour(comparison),
        "behaviour": [
            *(curve(key.removeprefix("eval/"), groups, key) for key in leading[:_METRICS]),
            *breakdowns.invalid_moves(comparison, metrics),
        ],
        "turns": [*breakdowns.turns(comparison, metrics)][:_METRICS],
        "differences": transcripts.differences(),
        "transcripts": transcripts.side_by_side(),
        "lineages": [[*lineage(run)] for run in [run for run in all_runs if run.selections][:_LINEAGES]],
        "time": breakdowns.time_spent(comparison),
        "probes": [(run.name, *sigma_search.table(run.probe)) for run in all_runs if run.probe][:_PROBES],
        "others": [curve(key, groups, key) for key in others[:_METRICS]],
        "runs": tables.runs(comparison),
    }
