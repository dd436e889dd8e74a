"""PBT's family tree, and the settings that the final model's ancestors trained with."""

from collections.abc import Iterator
from itertools import count, pairwise, takewhile

from covey.reports.charts import Chart, Trace, chart, colour, numbers
from covey.reports.runs import Run

_DOTS = 4000  # the most dots in a chart; beyond that, only some selections show their members


def lineage(run: Run) -> Iterator[Chart]:
    rows = run.selections
    members = list(takewhile(lambda member: f"member/{member}/parent" in rows[0], count()))
    # A row has each member's settings and fitness up to its step, and the parent that it continues from.
    line = [int(run.last.get("train/best", 0))]
    for row in reversed(rows):
        line.append(line[-1] if row is run.last else int(row[f"member/{line[-1]}/parent"]))
    ancestors, steps = line[:0:-1], [row["step"] for row in rows]
    every = 1 + len(rows) * len(members) // _DOTS
    shown = rows[::every]

    def dots(name: str | None) -> Trace:
        fitness = [row.get(f"member/{member}/fitness") for row in shown for member in members]
        ys = [row.get(f"member/{member}/{name}") if name else member for row in shown for member in members]
        marker = {"color": numbers(fitness), "colorscale": "Viridis", "showscale": not name, "size": 7}
        xs = [row["step"] for row in shown for _ in members]
        return {"name": "members", "x": xs, "y": numbers(ys), "mode": "markers", "marker": marker}

    def winner(ys: list[int]) -> Trace:
        style = {"color": colour(1), "width": 3}
        return {"name": "the model's ancestors", "x": steps, "y": numbers(ys), "mode": "lines", "line": style}

    links = [
        point
        for old, new in (pairwise(rows) if every == 1 else ())
        for member in members
        for point in ((old["step"], old[f"member/{member}/parent"]), (new["step"], member), (None, None))
    ]
    edges = {"x": [x for x, _ in links], "y": [y for _, y in links], "mode": "lines", "hoverinfo": "skip"}
    traces = [edges | {"line": {"color": "#b8b8b8", "width": 1}}, winner(ancestors), dots(None)]
    yield chart(f"{run.name}: descent, coloured by fitness", traces, "steps", "member")
    names = [key.removeprefix("member/0/") for key in rows[0] if key.startswith("member/0/")]
    for name in (name for name in names if name not in ("parent", "fitness")):
        traces = [
            winner([row[f"member/{x}/{name}"] for row, x in zip(rows, ancestors, strict=True)]),
            dots(name),
        ]
        values = [y for y in traces[1]["y"] if y is not None]
        scale = "log" if 0 < 10 * min(values) < max(values) else "linear"
        yield chart(f"{run.name}: {name}", traces, "steps", yaxis={"type": scale})
