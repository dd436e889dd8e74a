"""run.json: the run format, and whatever outside the recipe could change a result."""

import os
import platform
from collections.abc import Iterable
from pathlib import Path

from pydantic import Field

from covey import usercode
from covey.reference import Reference
from covey.run.places import Places, export_places
from covey.run.protocols import Task
from covey.system.files import Record, sha256

FORMAT = 2


class Dependencies(Record):
    versions: dict[str, str]
    hardware: dict[str, str]
    files: dict[str, str]  # the SHA-256 of each of the user's own

    def edited_files(self, places: Places) -> list[str]:
        """The recorded files that are still there, with other contents."""
        paths = {places.find(recorded): was for recorded, was in self.files.items()}
        return [path for path, was in paths.items() if os.path.isfile(path) and not _kept(Path(path), was)]

    def changes_until(self, now: "Dependencies", places: Places) -> list[str]:
        def is_replaced(path: str) -> bool:
            namesake = path not in now.files and Path(path).name in (Path(file).name for file in now.files)
            return namesake or not os.path.isfile(path)

        # That is no change if the task has the same contents under another name.
        replaced = [
            recorded
            for recorded, was in self.files.items()
            if was not in now.files.values() and is_replaced(places.find(recorded))
        ]
        changes = [f"{path} has changed" for path in (*self.edited_files(places), *replaced)]
        present = now.versions | now.hardware
        for name, was in (self.versions | self.hardware).items():
            if present.get(name, was) != was:
                changes.append(f"{name} was {was} and is now {present[name]}")
        return changes


class Change(Dependencies):
    step: int  # the checkpoint from which the run went on in these surroundings
    rescored: bool = False  # whether the same models then earned clearly other rewards on the same episodes
    evaluated: bool = True  # whether that checkpoint had been evaluated before

    def precedes(self, step: int) -> bool:
        """Whether that step's evaluation came after this change."""
        return step > self.step or (step == self.step and not self.evaluated)


class Versioned(Record):
    format: int


class Provenance(Dependencies, Versioned):
    directory: str  # where the run was started, and so where `gym:module:ID` is found
    places: list[str] = Field(default=[])  # each path that the run folder has trained at, the oldest first
    changes: list[Change] = Field(default=[])

    @property
    def latest(self) -> Dependencies:
        """The surroundings in which the run last trained."""
        return self.changes[-1] if self.changes else self


def _kept(file: Path, digest: str) -> bool:
    """A base model's file counts too if a later export has set it aside, since the run follows it there."""
    copies = (folder / file.name for folder in export_places(file.parent))
    return any(copy.is_file() and sha256(copy) == digest for copy in copies)


def surroundings(task: Task, methods: Iterable[str]) -> Dependencies:
    from importlib.metadata import version

    versions = {name: version(name) for name in ("covey", *task.packages)}
    own = filter(None, map(Reference.parse, methods))
    files = [*task.files, *(path for one in own for path in usercode.imported_with(one.file))]
    return Dependencies(
        versions={"python": platform.python_version(), **versions, **task.versions},
        hardware={"system": platform.system(), "machine": platform.machine(), "cpu": cpu_name()},
        files={str(path): sha256(path) for path in files},
    )


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")  # on Linux, platform.processor() is empty or only the architecture
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None) or platform.processor()
