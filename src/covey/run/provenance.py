"""run.json: the run format, and whatever outside the recipe could change a result."""

import platform
from collections.abc import Iterable
from pathlib import Path

from pydantic import Field

from covey import catalog, usercode
from covey.run.files import Record, sha256
from covey.run.protocols import Task

FORMAT = 1


class Surroundings(Record):
    versions: dict[str, str]
    hardware: dict[str, str]
    files: dict[str, str]  # the SHA-256 of each of the user's own

    def changes_since(self, old: "Surroundings") -> list[str]:
        hashes = set(self.files.values())  # a file that has only moved is no change
        # Nor is a module that this process had imported before the task, and so did not list.
        hashes |= {
            sha256(Path(path)) for path in old.files.keys() - self.files.keys() if Path(path).is_file()
        }
        changes = [f"{path} has changed" for path, was in old.files.items() if was not in hashes]
        now = self.versions | self.hardware
        for name, was in (old.versions | old.hardware).items():
            if now.get(name, was) != was:
                changes.append(f"{name} was {was} and is now {now[name]}")
        return changes


class Change(Surroundings):
    step: int  # the checkpoint from which the run went on in these surroundings


class Versioned(Record):
    format: int


class Provenance(Surroundings, Versioned):
    directory: str  # where the run was started, and so where `gym:module:ID` is found
    changes: list[Change] = Field(default=[])


def surroundings(task: Task, methods: Iterable[str]) -> Surroundings:
    from importlib.metadata import version

    versions = {name: version(name) for name in ("covey", *task.packages)}
    own = filter(None, map(catalog.split_file_name, methods))
    files = [*task.files, *(path for file, _ in own for path in usercode.imported_with(file))]
    return Surroundings(
        versions={"python": platform.python_version(), **versions, **task.versions},
        hardware={"system": platform.system(), "machine": platform.machine(), "cpu": cpu_name()},
        files={str(path): sha256(path) for path in files},
    )


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")  # on Linux, platform.processor() is empty or only the architecture
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None) or platform.processor()
