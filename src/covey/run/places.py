"""Finds a run's files after its project has been copied or moved.

A run records absolute paths, and its *places*: each path that the run folder had when it trained. If a file
exists at the same position relative to the run folder today, it is the project's own copy and takes
precedence over the recorded path.
"""

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from covey.recipe.loading import MOVABLE, Tables
from covey.reference import file_of, with_file

PATH_KEYS = (*MOVABLE, "model.name", "model.init")
EARLIER = ".earlier-"  # an export that was set aside is renamed to NAME.earlier-1, and so on


class Places:
    def __init__(self, now: Path, earlier: Sequence[str], files: Collection[str] = ()) -> None:
        """`now` is the run folder, `earlier` its places, oldest first, and `files` the paths it recorded."""
        self._earlier, self._files = earlier, files
        names = _names(now)
        self._now = next((x for x in names if any(self._copy(file, x) for file in files)), names[0])

    @property
    def has_moved(self) -> bool:
        """Whether the run folder has moved since it last trained."""
        return self._now not in self._earlier[-1:]

    def find(self, recorded: str) -> str:
        """Return where a recorded path, `file.py:Name` or `mjx:file.py:Name` is now. Keep any other name."""
        copy = self._copy(file_of(recorded), self._now)
        return with_file(recorded, copy) if copy else recorded

    def _copy(self, path: str, now: str) -> str | None:
        if not (os.path.isabs(path) and self._earlier):
            return None
        # The path was recorded while the run was in the same project, so use the place nearest to the path.
        then = max(reversed(self._earlier), key=lambda place: len(os.path.commonpath([place, path])))
        copy = os.path.normpath(Path(now, os.path.relpath(path, then)))
        return copy if os.path.exists(copy) else None

    def recipe(self, tables: Tables) -> Tables:
        """Return a saved recipe with each of its paths updated."""

        def found(value: Any, key: str) -> Any:
            if isinstance(value, dict):
                return {name: found(x, f"{key}.{name}".removeprefix(".")) for name, x in value.items()}
            if isinstance(value, list):
                return [found(x, key) for x in value]
            if not isinstance(value, str):
                return value
            is_path = key in PATH_KEYS or (key.startswith("task.args.") and self._is_in_project(value))
            return self.find(value) if is_path else value

        today: Tables = found(tables, "")
        return today

    def _is_in_project(self, text: str) -> bool:
        """Return whether a task's argument names a recorded file, or a project folder that holds one."""
        if (path := self.find(text)) == text:
            return False
        inside = (file for file in map(self.find, self._files) if Path(file).is_relative_to(path))
        return any(Path(path).is_relative_to(os.path.commonpath([self._now, file])) for file in inside)


def place_of(run: Path, directory: str) -> str:
    """Return a run's path as seen from its project, where `runs` may be a link to another disk."""
    return max(_names(run), key=lambda name: len(os.path.commonpath([name, directory])))


def _names(run: Path) -> tuple[str, str]:
    return os.path.realpath(run), os.path.abspath(run)


def export_places(folder: Path) -> Iterator[Path]:
    """Yield the folder, and then each path it would have if its export had been set aside or put back."""
    yield folder
    for export in (folder, folder.parent):
        name = re.sub(rf"{re.escape(EARLIER)}\d+$", "", export.name)
        earlier = sorted(export.parent.glob(f"{glob.escape(name)}{EARLIER}*"), reverse=True)
        for place in (export.parent / name, *earlier):
            yield place / folder.relative_to(export)


def first_place(now: Path, directory: str, files: Sequence[str]) -> str:
    """Infer where a run of format 1 was trained, since that format did not record it.

    Suppose that a folder above the run holds the user's files at the same relative paths as the starting
    `directory`, or a folder inside it, did. Then that folder is a copy of the project.
    """
    now, started = now.resolve(), Path(directory)
    inside = [Path(file) for file in files if Path(file).is_relative_to(started)]
    if not inside:
        return str(now)
    nearest = Path(os.path.commonpath([file.parent for file in inside]))
    projects = [folder for folder in (nearest, *nearest.parents) if folder.is_relative_to(started)]
    for copy in now.parents:
        if copy in projects:
            break
        for project in reversed(projects):
            mirrored = any(os.path.isfile(copy / file.relative_to(project)) for file in inside)
            if mirrored and not copy.is_relative_to(project):
                return str(project / now.relative_to(copy))
    return str(now)
