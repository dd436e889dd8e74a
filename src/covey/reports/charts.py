"""What every chart shares. A chart is plotly's JSON, built directly: its classes take seconds to check it."""

import html
from collections.abc import Iterable
from typing import Any

import numpy as np

from covey.errors import printable

Trace = dict[str, Any]
Chart = dict[str, Any]

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fbf", "#8c6d31", "#444444")


def chart(title: str, traces: list[Trace], x: str = "", y: str = "", **layout: Any) -> Chart:
    axes = {
        f"{name}axis": {"title": {"text": text(words)}, "automargin": True, "zeroline": False}
        | layout.pop(f"{name}axis", {})
        for name, words in (("x", x), ("y", y))
    }
    return {"title": title, "data": traces, "layout": {"showlegend": False, **axes, **layout}}


def colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def text(words: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(printable(words), quote=False)


def numbers(values: Iterable[Any]) -> list[float | None]:
    """Short in JSON, which has no NaN."""
    return [float(f"{x:.6g}") if abs(x) < np.inf else None for x in np.asarray(values, float).tolist()]
