"""Shows progress in a notebook as one output that changes in place. It needs no widgets and no scripts."""

import sys
import time
from collections import deque
from html import escape

from covey.run.protocols import Row

_REFRESH_SECONDS = 0.5
_MOST_LINES, _MOST_POINTS = 200, 500
_WIDTH, _HEIGHT, _MARGIN = 480, 130, 60
_BOX = "max-height:12em;overflow:auto;display:flex;flex-direction:column-reverse"  # scrolled to its end
_LINES = "margin:0;flex:none;white-space:pre-wrap"


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class Cell:
    """A `Display` of a bar, the curve of the evaluations, and the latest lines."""

    is_live = True

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)
        self._points: list[tuple[int, float]] = []
        self._status, self._spent, self._has_drawn = "", 0.0, False
        self._drawn_at: float | None = None

    def start(self) -> None:
        pass

    def update(self, line: str, spent: float, row: Row) -> None:
        self._status, self._spent = line, min(spent, 1)
        if row.get("eval/reward") is not None:
            self._points.append((row["samples"], row["eval/reward"]))
        self._has_drawn = time.monotonic() - (self._drawn_at or 0) > _REFRESH_SECONDS or not row["step"]
        if self._has_drawn:
            self._draw()

    def say(self, line: str) -> None:
        self._lines.append(line)
        # A line comes right after its step's update, and the next step may be far off.
        if not self._status or self._has_drawn:
            self._draw()

    def stop(self) -> None:
        self._draw()

    def _draw(self) -> None:
        text = "\n".join(self._lines)
        bar = f'<progress value="{self._spent:.3f}"></progress> <code>{escape(self._status)}</code>'
        lines = f'<div style="{_BOX}"><pre style="{_LINES}">{escape(text)}</pre></div>'
        html = f"<div>{bar if self._status else ''}</div>{_curve(self._points)}{lines}"
        send = self._handle.display if self._drawn_at is None else self._handle.update
        send({"text/html": html, "text/plain": text}, raw=True)
        self._drawn_at = time.monotonic()


def _curve(points: list[tuple[int, float]]) -> str:
    if len(points) < 2:
        return ""
    samples, rewards = zip(*points[:-1][:: len(points) // _MOST_POINTS + 1], points[-1], strict=True)
    low, high = min(rewards), max(rewards)
    top, bottom = 10, _HEIGHT - 22
    xs = (_MARGIN + (_WIDTH - _MARGIN) * (x - samples[0]) / (samples[-1] - samples[0] or 1) for x in samples)
    ys = (bottom - (bottom - top) * (y - low) / (high - low or 1) for y in rewards)
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    labels = [
        (_MARGIN - 6, top + 4, f"{high:.4g}"),
        (_MARGIN - 6, bottom + 4, f"{low:.4g}"),
        (_WIDTH, _HEIGHT - 4, f"Evaluation reward, from {samples[0]:,} to {samples[-1]:,} samples"),
    ]
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" text-anchor="end" fill="currentColor">'
        f'<polyline points="{line}" fill="none" stroke="#1f77b4" stroke-width="2"/>'
        + "".join(f'<text x="{x}" y="{y}">{label}</text>' for x, y, label in labels)
        + "</svg>"
    )
