"""Writing what a command makes to the file that --out names."""

from collections.abc import Iterable
from pathlib import Path

from covey.errors import UsageError
from covey.run import files
from covey.run.folder import RunFolder


def check_outside(out: Path, runs: Iterable[RunFolder]) -> None:
    if any(run.owns(out) for run in runs):
        raise UsageError(
            f"{out} is one of the files inside the run, and would be lost. Choose another --out."
        )


def check_target(out: Path, example: str, runs: Iterable[RunFolder] = ()) -> None:
    check_outside(out, runs)
    if out.exists() and not out.is_file():
        raise UsageError(f"{out} is a folder or a device. Name a file for --out, such as {example}.")


def deliver(out: Path, data: bytes) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        files.replace(out.resolve(), data)
    except OSError as error:
        raise unwritable(out, error) from None


def unwritable(out: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {out}: {error.strerror}. Choose another --out.")
