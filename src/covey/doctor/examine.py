"""Runs the checks in child processes, so that a crash or a hang in a driver is a finding too."""

import logging
import platform
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name

import loky

from covey import catalog
from covey.doctor.checks import Finding, Mismatch
from covey.errors import RunError, UsageError
from covey.run.provenance import cpu_name
from covey.system import memory, nvidia
from covey.system.child_process import Child

_TIMEOUT = 300.0  # seconds for one check, which may compile
# These warn when a GPU's quick path fails and a slower one takes its place, with the same results.
_FALLBACKS = ("covey.llm.engine.step_runner", "covey.control.device.physics")


def machine() -> list[str]:
    cores = loky.cpu_count()
    return [
        f"Covey {version('covey')}, Python {platform.python_version()}",
        f"{cpu_name()}, {cores} core{'s' * (cores > 1)}; {memory.describe()}",
        *([f"GPU: {line}" for line in nvidia.described()] or ["No NVIDIA GPU: nvidia-smi lists none"]),
    ]


def findings() -> Iterator[Finding]:
    yield from of("covey.doctor.control:checks", "Control")
    try:
        catalog.require("They need", "llm", *catalog.LLM_EXTRA)
    except UsageError as error:
        yield Finding("absent", "Language models", str(error))
    else:
        yield from of("covey.doctor.language:checks", "Language models")


def of(checks: str, path: str) -> Iterator[Finding]:
    """Run the checks at an import path. `path` takes the blame until the first of them starts."""
    with tempfile.TemporaryDirectory(prefix="covey-doctor-") as folder, Path(folder, "log").open("wb") as log:
        child = Child(f"{__name__}:work", Path(folder), {"HF_HUB_OFFLINE": "1"}, log=log.fileno())
        try:
            child.connection.send(checks)
            while child.connection.poll(_TIMEOUT):
                if (message := child.connection.recv()) is None:
                    return
                if isinstance(message, Finding):
                    yield message
                else:
                    path = message
            cause = f"It gave no answer in {_TIMEOUT:g} s."
        except (EOFError, ConnectionError):
            last = Path(folder, "log").read_text(errors="replace").strip().rpartition("\n")[2][-300:]
            cause = f"Its process ended with {child.death()}. {last}".strip()
        finally:
            child.kill()
        yield Finding("WRONG", path, f"{cause} The checks after it were not run.")


def work(connection: Connection) -> None:
    logging.getLogger("covey").setLevel(logging.ERROR)
    notes = BufferingHandler(100)
    for logger in map(logging.getLogger, _FALLBACKS):
        logger.setLevel(logging.WARNING)
        logger.addHandler(notes)
    for check in resolve_name(connection.recv())():
        if isinstance(check, Finding):
            connection.send(check)
            continue
        connection.send(check.path)
        notes.flush()
        try:
            detail = ". ".join([check.run(), *(note.getMessage() for note in notes.buffer)])
            connection.send(Finding("ok", check.path, detail))
        except Exception as error:
            kind = "" if isinstance(error, Mismatch | RunError | UsageError) else f"{type(error).__name__}: "
            connection.send(Finding("WRONG", check.path, f"{kind}{error}"[:600]))
    connection.send(None)
