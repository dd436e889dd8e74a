"""What all charts share. Charts are built as plotly's JSON, because its classes take seconds to validate."""

import html
from collections.abc import Iterable
from typing import Any

import numpy as np

from covey.errors import printable

Trace = dict[str, Any]
Chart = dict[str, Any]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fbf", "#8c6d31", "#444444")


def chart(title: str, traces: list[Trace], x: str = "", y: str = "", **layout: Any) -> Chart:
    axes = {
        f"{name}axis": {"title": {"text": text(words)}, "automargin": True, "zeroline": False}
        | layout.pop(f"{name}axis", {})
        for name, words in (("x", x), ("y", y))
    }
    return {"title": title, "data": traces, "layout": {"showlegend": False, **axes, **layout}}


def colour(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


def text(words: str) -> str:
    """Escape a label, since plotly interprets HTML tags."""
    return html.escape(printable(words), quote=False)


def numbers(values: Iterable[Any]) -> list[float | None]:
    """Round values to keep the JSON short. NaN and infinity, which JSON lacks, become None."""
    return [float(f"{x:.6g}") if abs(x) < np.inf else None for x in np.asarray(values, float).tolist()]
