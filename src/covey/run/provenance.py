"""The contents of run.json: the run format, and everything outside the recipe that could change a result."""

import os
import platform
from pathlib import Path

from pydantic import Field

from covey import usercode
from covey.objects import held
from covey.recipe.loading import Tables, method_names
from covey.reference import Reference
from covey.run.places import Places, export_places
from covey.run.protocols import Task
from covey.system.files import Record, sha256

FORMAT = 2


class Dependencies(Record):
    versions: dict[str, str]
    hardware: dict[str, str]
    files: dict[str, str]  # the SHA-256 of each of the user's files

    def edited_files(self, places: Places) -> list[str]:
        """Return the recorded files that still exist and have different contents."""
        paths = {places.find(recorded): was for recorded, was in self.files.items()}
        return [
            path for path, was in paths.items() if os.path.isfile(path) and not _is_unchanged(Path(path), was)
        ]

    def changes_until(self, now: "Dependencies", places: Places) -> list[str]:
        def is_replaced(path: str) -> bool:
            same_name = path not in now.files and Path(path).name in (Path(file).name for file in now.files)
            return same_name or not os.path.isfile(path)

        # A replaced file is not a change if the task has the same contents under another name.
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
    step: int  # the checkpoint from which the run continued with these dependencies
    rescored: bool = False  # whether the same models then scored clearly differently on the same episodes
    evaluated: bool = True  # whether that checkpoint was evaluated before the change
    earlier_args: str | None = None  # task.args up to this step, as TOML, if a resume changed them

    def precedes(self, step: int) -> bool:
        """Return whether the evaluation of `step` came after this change."""
        return step > self.step or (step == self.step and not self.evaluated)


class Versioned(Record):
    format: int


class Provenance(Dependencies, Versioned):
    directory: str  # where the run was started, and so where `gym:module:ID` is found
    places: list[str] = Field(default=[])  # each path at which the run folder has trained, oldest first
    changes: list[Change] = Field(default=[])

    @property
    def latest(self) -> Dependencies:
        """The dependencies with which the run last trained."""
        return self.changes[-1] if self.changes else self

    @property
    def last_step_of_other_args(self) -> int:
        """The last step that had other task.args than the run has now, or else -1."""
        return max((change.step for change in self.changes if change.earlier_args is not None), default=-1)


def _is_unchanged(file: Path, digest: str) -> bool:
    """Return whether a file has this hash, even if a later export has set its folder aside.

    A run follows its base model to the folder that was set aside.
    """
    copies = (folder / file.name for folder in export_places(file.parent))
    return any(copy.is_file() and sha256(copy) == digest for copy in copies)


def dependencies(task: Task, tables: Tables) -> Dependencies:
    from importlib.metadata import version

    versions = {name: version(name) for name in ("covey", *task.packages)}
    objects = {f"{held.PREFIX}{held.label_of(name)}": x for name, x in held.digests(tables).items()}
    references = filter(None, map(Reference.parse, method_names(tables).values()))
    files = [*task.files, *(path for one in references for path in usercode.imported_with(one.file))]
    return Dependencies(
        versions={"python": platform.python_version(), **versions, **task.versions, **objects},
        hardware={"system": platform.system(), "machine": platform.machine(), "cpu": cpu_name()},
        files={str(path): sha256(path) for path in files},
    )


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")  # on Linux, platform.processor() is empty or only the architecture
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None) or platform.processor()
