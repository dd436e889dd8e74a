"""Shows progress: a line for each evaluation and, on a terminal or in a notebook, a live bar."""

import time
from contextlib import suppress
from typing import Protocol, Self

from covey.errors import printable
from covey.run import sigma_search
from covey.run.notebook import Cell, in_notebook
from covey.run.protocols import Row

_QUIET_SECONDS = 30  # the longest time that a log file goes without a new line


def score(row: Row) -> str:
    """Format a row's evaluation as `reward ± standard error`."""
    if row["eval/reward"] is None:
        return "none (every episode failed)"
    failed = f" ({row['eval/failed']} failed)" if row.get("eval/failed") else ""
    detail = ""
    if "eval/truncated" in row:
        exact = "" if row["eval/exact"] is None else f"{row['eval/exact']:.0%} exact, "
        detail = f" ({exact}{row['eval/length']:.1f} tokens)"
    elif "eval/success" in row:
        detail = f" ({row['eval/success']:.0%} success)"
    return f"{figure(row['eval/reward'])} ± {figure(row['eval/stderr'])}{detail}{failed}"


def figure(value: float) -> str:
    return f"{value:.1f}" if 10 <= abs(value) < 1e9 else f"{value:.3g}"


class Display(Protocol):
    is_live: bool  # whether `update` shows anything

    def start(self) -> None: ...

    def update(self, line: str, spent: float, row: Row) -> None:
        """Replace the line that shows the present step."""

    def say(self, line: str) -> None: ...

    def stop(self) -> None: ...


class Terminal:
    """A `Display` on stderr, with a live bar if that is a terminal."""

    def __init__(self, visible: bool) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, TaskProgressColumn, TextColumn
        from rich.progress import Progress as Bar

        self._console = Console(
            stderr=True, quiet=not visible, highlight=False, markup=False, soft_wrap=True, force_jupyter=False
        )
        # By default Rich exits, which would end the run, when a reader such as `tee` goes away.
        self._console.on_broken_pipe = lambda: setattr(self._console, "quiet", True)  # type: ignore[method-assign]
        self.is_live = visible and self._console.is_interactive
        self._bar = Bar(
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self.is_live,
        )
        self._task = self._bar.add_task("evaluating", total=1.0)

    def start(self) -> None:
        self._bar.start()

    def update(self, line: str, spent: float, row: Row) -> None:
        self._bar.update(self._task, completed=spent, description=line)

    def say(self, line: str) -> None:
        with suppress(OSError):  # a closed terminal or a full disk must not stop training
            self._console.print(line)

    def stop(self) -> None:
        if self.is_live:
            with suppress(OSError):
                self._bar.stop()


class Progress:
    def __init__(self, visible: bool) -> None:
        self._display: Display = Cell() if visible and in_notebook() else Terminal(visible)
        self._printed_at = time.monotonic()

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._display.stop()

    def show(self, row: Row, spent: float) -> None:
        line = f"step {row['step']:>4}  {row['seconds']:5.0f} s  {row['samples']:>11,} samples"
        if row.get("train/reward") is not None:
            line += f"  train {figure(row['train/reward']):>7}"
        elif "train/reward" not in row and "train/loss" in row:  # supervised training earns no reward
            line += f"  loss  {figure(row['train/loss']):>7}"
        self._display.update(line, spent, row)
        if "eval/reward" in row:
            self.say(f"{line:<55}  eval {score(row)}")
        elif not self._display.is_live and time.monotonic() - self._printed_at > _QUIET_SECONDS:
            self.say(line)

    def show_probe(self, row: Row) -> None:
        lines, conclusion = sigma_search.table(row)
        self.say(
            "\n".join(["{:>9} {:>10} {:>10}  {}".format(*line).rstrip() for line in lines] + [conclusion])
        )

    def say(self, line: str) -> None:
        self._printed_at = time.monotonic()
        self._display.say(printable(line))
